"""The configs that a search tries before it samples: warm starts and a built-in one."""

from pathlib import Path

from search_spaces.space import Space
from trainables.config import Config
from trainables.settings import SelfTrainingSettings, Value
from tuner.analysis.ranking import TrialRanking

WARM_START_COUNT = 3
InitialConfig = dict[str, Value]


def load_warm_start_configs(study_directory: Path, method: str) -> list[InitialConfig]:
    """Return the settings of the best configs in `study_directory`, for a search of `method`.

    From another method only the recipe and self-training settings carry over, because names such
    as `alpha` mean different things in different methods.
    """
    ranking = TrialRanking.load(study_directory)
    names = set(ranking.spec.reference_config.settings)
    if ranking.spec.reference_config.method != method:
        names &= SelfTrainingSettings.get_rules().keys()
    candidates = ranking.get_top_candidates(WARM_START_COUNT, study_directory)
    return [{name: candidate.config.settings[name] for name in names} for candidate in candidates]


def clip_to_space(
    configs: list[InitialConfig], reference: Config, space: Space
) -> list[InitialConfig]:
    """Return `configs` as distinct points of `space`. Missing values come from `reference`."""
    clipped = (space.clip_settings(reference.settings | values) for values in configs)
    distinct = {tuple(values.values()): values for values in clipped}.values()
    return [values for values in distinct if not values.items() <= reference.settings.items()]
