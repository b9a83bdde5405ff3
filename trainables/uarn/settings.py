"""UARN's hyperparameters and ablation tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from trainables.settings import TARGET_EXTENSIONS, Rule, SelfTrainingSettings, Value
from trainables.variants import Changes, Variant, against_tuned, chain_variants

# The paper's values for Oracle-241. It specifies none for photos, which use these too.
ORACLE_OVERRIDES = {"mu": 0.1, "lam": 0.2, "tau": 0.85}


@dataclass(frozen=True)
class UarnSettings(SelfTrainingSettings):
    title = "UARN"
    recipe_overrides = {  # noqa: RUF012
        "svhn": {"lr": 0.003},
        "characters": ORACLE_OVERRIDES,
        "photos": ORACLE_OVERRIDES,
        "frozen": ORACLE_OVERRIDES,
    }
    companion_metrics = {"tau": ("mask_rate", "purity")}  # noqa: RUF012

    mu: Annotated[float, Rule(float, "weight of attention consistency", least=0)] = 0.3
    lam: Annotated[float, Rule(float, "weight of attention separability", least=0)] = 0.005
    alpha: Annotated[float, Rule(float, "sharpness of the foreground mask", above=0)] = 100.0
    beta: Annotated[
        float, Rule(float, "mask threshold, as a fraction of the map's maximum", least=0, most=1)
    ] = 0.55
    transform: Annotated[
        str, Rule(str, "transform for attention consistency", choices=("rotation", "flip", "scale"))
    ] = "rotation"
    threshold_ac: Annotated[bool, Rule(bool, "consistency on confident images only")] = True
    threshold_as: Annotated[bool, Rule(bool, "separability on confident images only")] = True
    weigh_entropy: Annotated[bool, Rule(bool, "weight separability by prediction entropy")] = True
    reversal: Annotated[
        float, Rule(float, "gradient reversal coefficient; 1 in the paper", least=0)
    ] = 1.0

    def get_target_view(self) -> str:
        return self.transform

    @classmethod
    def get_derived_defaults(cls, settings: Mapping[str, Value]) -> dict[str, Value]:
        transform = "flip" if settings["flip"] else "rotation"
        return super().get_derived_defaults(settings) | {"transform": transform}

    def ablations(self) -> list[Variant]:
        """Return the rows of the paper's tables III to VII."""
        no_attention_losses = {"mu": 0.0, "lam": 0.0}
        extensions = self.list_extension_ablations()
        no_regularizers = {name: 0.0 for name in TARGET_EXTENSIONS if self.get_builtin(name)}
        no_extensions = {"nu": 0.0, "distort": 0.0} | no_regularizers
        # DANN's alpha is the same coefficient.
        adversarial = {"alpha": self.get_builtin("reversal")}
        other_names = (
            name for name in self.get_rules()["transform"].choices if name != self.transform
        )
        transforms = {name: {"transform": name} for name in other_names}
        # The paper specifies no weight for it, so it has the weight of L_p unless nu was tuned.
        prediction: Changes = {"mu": 0.0, "nu": self.nu or 1.0}
        return [
            *chain_variants(
                "Loss terms",
                ("L_cls", {}, "source-only"),
                ("+ L_adv", adversarial, "dann"),
                ("+ L_p", no_extensions | no_attention_losses, ""),
                ("+ L_ac", no_extensions | {"lam": 0.0}, ""),
                ("+ L_as", no_extensions, ""),
                *(
                    [("+ distort (ours)", {"nu": 0.0} | no_regularizers, "")]
                    if self.distort
                    else []
                ),
                *([("+ L_pc (ours)", no_regularizers, "")] if self.nu else []),
                *([("+ extensions (ours)", {}, "")] if extensions else []),
            ),
            *against_tuned("Transform", transforms, tuned=f"{self.transform} (tuned)"),
            *against_tuned(
                "Consistency",
                {"prediction consistency": prediction, "no L_ac or L_as": no_attention_losses},
            ),
            *against_tuned(
                "Confidence",
                {
                    "no threshold on L_ac": {"threshold_ac": False},
                    "no threshold on L_as": {"threshold_as": False},
                    "no entropy weight": {"weigh_entropy": False},
                },
            ),
            *extensions,
        ]
