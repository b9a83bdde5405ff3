"""The hyperparameters of the baselines."""

from dataclasses import dataclass
from typing import Annotated

from trainables.settings import Rule, SelfTrainingSettings, Settings
from trainables.variants import Variant


@dataclass(frozen=True)
class SourceOnlySettings(Settings):
    title = "source-only"
    has_paper = False

    def ablations(self) -> list[Variant]:
        return []


@dataclass(frozen=True)
class DannSettings(SelfTrainingSettings):
    title = "DANN"
    has_paper = False

    alpha: Annotated[float, Rule(float, "gradient reversal coefficient", least=0)] = 1.0

    def ablations(self) -> list[Variant]:
        return [*super().ablations(), *self.list_extension_ablations()]
