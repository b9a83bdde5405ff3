"""`--revise`: continuing a study with other ranges or longer runs.

Only study.yaml changes, in one atomic write. Each stored run has its own config and step count.
"""

from dataclasses import replace
from pathlib import Path

from search_spaces.space import Choices, Range
from trainables.errors import UserError
from trainables.settings import Value
from tuner.analysis.ranking import TrialRanking
from tuner.scheduling.initial_configs import WARM_START_COUNT, InitialConfig
from tuner.storage.study_spec import MAX_TRIALS, StudySpec, count_default_trials

EXTENSION_FRACTIONS = (0.33, 0.67, 1)  # of the way from a range's old bound to its new one


def apply_revisable_changes(stored: StudySpec, new: StudySpec) -> StudySpec:
    """Return `stored` with those differences of `new` that a revision may make."""
    # Fixed values are part of the reference config, which was trained with them.
    names = stored.reference_config.settings.keys() - stored.space.fixed.keys()
    varied = {name: domain for name, domain in new.space.varied.items() if name in names}
    revised = replace(stored, space=replace(stored.space, entries=stored.space.entries | varied))
    if (steps := new.reference_config.steps) > stored.reference_config.steps:
        config = replace(stored.reference_config, steps=steps)
        return replace(revised, reference_config=config, first_rung=new.first_rung)
    return revised


def _list_new_values(old: Range | Choices, new: Range | Choices) -> list[Value]:
    """Return a few values of `new` that `old` lacks, which the sampler would be slow to reach."""
    if isinstance(new, tuple):
        return [value for value in new if value not in old][: len(EXTENSION_FRACTIONS)]
    numbers = [old.low, old.high] if isinstance(old, Range) else list(map(float, old))
    values: list[Value] = []
    for old_bound, new_position in ((min(numbers), 0), (max(numbers), 1)):
        start = new.normalize_value(min(max(old_bound, new.low), new.high))
        if start != new_position:
            positions = (start + x * (new_position - start) for x in EXTENSION_FRACTIONS)
            values += map(new.denormalize_value, positions)
    return values


def plan_revision(directory: Path, spec: StudySpec, has_budget: bool) -> StudySpec:
    """Return `spec`, a revision of the study in `directory`, with its first configs to try.

    Unless the command `has_budget` (`--trials` or `--time`), it adds the default number of trials.
    """
    ranking = TrialRanking.load(directory)
    stored, candidates = ranking.spec, ranking.rank_candidates()[:WARM_START_COUNT]
    configs: list[InitialConfig] = [candidate.config.settings for candidate in candidates]
    for name, domain in spec.space.varied.items() if candidates else ():
        old = stored.space.varied.get(name, (stored.reference_config.settings[name],))
        configs += [configs[0] | {name: value} for value in _list_new_values(old, domain)]
    spec = replace(spec, initial_configs=configs or stored.initial_configs)
    trial_count = len(ranking.search_runs)
    trials = trial_count + count_default_trials(spec.reference_config.recipe)
    if has_budget and spec.trials and spec.trials <= trial_count:
        raise UserError(
            f"the study has {trial_count} trials, so --trials {spec.trials} leaves none for the "
            f"revision. Raise it, for example to {trials}."
        )
    if has_budget:
        return spec
    return replace(spec, trials=min(trials, MAX_TRIALS), auto_trial_count=False)
