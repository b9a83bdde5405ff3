"""HTAN's hyperparameters and ablation tables."""

from dataclasses import dataclass
from typing import Annotated

from trainables.settings import LearningRate, Rule, SelfTrainingSettings
from trainables.variants import Changes, Variant, against_tuned, chain_variants


@dataclass(frozen=True)
class HtanSettings(SelfTrainingSettings):
    """The paper specifies `lr`, `order` and `games`. The other defaults are this project's."""

    title = "HTAN"
    recipe_overrides = {  # noqa: RUF012
        "characters": {"batch_size": 64},
        "photos": {"batch_size": 64},
        "frozen": {"batch_size": 32, "rank": 8},  # the attention dominates a step's time
    }

    lr: LearningRate = 0.001
    alpha: Annotated[float, Rule(float, "weight of the foreground adversarial loss", least=0)] = 1.0
    beta: Annotated[float, Rule(float, "weight of the background adversarial loss", least=0)] = 0.03
    orth: Annotated[float, Rule(float, "weight of the orthogonal loss", least=0)] = 0.01
    order: Annotated[
        int, Rule(int, "degree of the attention polynomial; 0 for none", least=0, most=32)
    ] = 6
    rank: Annotated[int, Rule(int, "rank-one terms per degree", least=1, most=1024)] = 16
    games: Annotated[
        str, Rule(str, "alternating or joint updates", choices=("triple", "joint"))
    ] = "triple"

    def ablations(self) -> list[Variant]:
        """Return the grid of the paper's tables 1 and 4, and its last column compared by order."""
        orders = {"no attention": 0, "order 1": 1, "order 6": 6}
        additions: dict[str, Changes] = {
            "": {"games": "joint", "beta": 0.0, "orth": 0.0},
            " + orth": {"games": "joint", "beta": 0.0},
            " + orth + games": {"games": "triple"},
        }
        grid = {
            name + addition: {**changes, "order": order}
            for name, order in orders.items()
            for addition, changes in additions.items()
        }
        last_column = ((name, grid[f"{name} + orth + games"], "") for name in orders)
        return [
            *against_tuned("Grid", grid),
            *chain_variants("Attention, with orth and games", *last_column),
            *self.list_extension_ablations(),
        ]
