"""Compare `--revise` with a new study, after a range that excluded the optimum is widened.

PYTHONPATH=tests python benchmarks/revision.py [--repeats 30]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from support.simulation import create_search_queue, create_spec, create_stored_study, simulate_runs
from support.synthetic_objectives import SPACE, SyntheticObjective

from search_spaces.space import Range, Space
from tuner.jobs.revision import plan_revision
from tuner.scheduling.initial_configs import clip_to_space
from tuner.storage.run_store import RunStore
from tuner.storage.study_spec import DEFAULT_TRIALS, FIRST_RUNG_EVALUATION, STUDY_DATABASE

MAX_NEW_TRIALS, OPTIMUM_MARGIN = 100, 0.03


def count_trials(objective: SyntheticObjective, queue, threshold: float) -> int:
    """Return the new trials until one completes with a true score of at least `threshold`."""
    first_trial = len(queue.runs)
    for trial_count in range(1, MAX_NEW_TRIALS + 1):
        while len(queue.runs) < first_trial + trial_count or not queue.runs[-1].has_ended:
            simulate_runs(queue, objective, evaluations=1)
        run = queue.runs[-1]
        if (
            run.state == "complete"
            and objective.compute_true_score(run.config.settings) >= threshold
        ):
            break
    return trial_count


def compare_searches(seed: int, directory: Path) -> tuple[int, int]:
    """Return the trial counts of a revision and of a new study, on the full space."""
    objective = SyntheticObjective("plain", seed)
    name, optimum = objective.active_names[0], float(objective.optima[0])  # the strongest effect
    positions = (0, optimum - 0.3) if optimum > 0.5 else (optimum + 0.3, 1)
    domain = SPACE.varied[name]
    narrow = Space(
        SPACE.entries | {name: Range(*map(domain.denormalize_value, positions), domain.log)}
    )
    spec = create_spec("htan", SPACE, trials=10**3, first_rung=FIRST_RUNG_EVALUATION, confirm=0)
    spec = replace(spec, reference_config=replace(spec.reference_config, seed=seed))
    best = dict(spec.reference_config.settings)
    for key, values in SPACE.varied.items():  # the effects are additive
        grid = values if isinstance(values, tuple) else values.create_grid(101)
        best[key] = max(grid, key=lambda value: objective.compute_true_score(best | {key: value}))
    threshold = objective.compute_true_score(best) - OPTIMUM_MARGIN

    old_spec = replace(spec, space=narrow, trials=DEFAULT_TRIALS)
    create_stored_study(directory, old_spec, objective, with_sensitivity=False)
    configs = plan_revision(directory, spec, has_budget=True).initial_configs
    revised = replace(spec, initial_configs=clip_to_space(configs, spec.reference_config, SPACE))
    with RunStore(directory / STUDY_DATABASE, write=True) as store:
        revised_count = count_trials(objective, create_search_queue(revised, store), threshold)
    return revised_count, count_trials(objective, create_search_queue(spec), threshold)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=30)
    with tempfile.TemporaryDirectory() as root:
        seeds = range(parser.parse_args().repeats)
        counts = [compare_searches(seed, Path(root, str(seed))) for seed in seeds]
    for label, values in zip(("revision", "new study"), zip(*counts, strict=True), strict=True):
        print(f"{label}: median {median(values)} trials, of {sorted(values)}")
