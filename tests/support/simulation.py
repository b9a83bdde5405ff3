"""The real queue, sampler, pruner and store, with a score function instead of training.

A score function takes a run and a step from 1 to 9, and returns the validation accuracy, or None
to make the run diverge.
"""

from pathlib import Path

import numpy as np

from search_spaces.space import load_default_space
from trainables.config import Config, EvaluationResult
from trainables.data.tasks import DataPaths
from tuner.analysis import table_export
from tuner.scheduling.run_queue import RunQueue
from tuner.scheduling.search_planner import SearchPlanner
from tuner.storage.run_store import RunStore
from tuner.storage.study_spec import StudySpec

SPLIT_SIZES = {"source": 1000, "target": 1000, "validation": 400, "test": 500}


def create_spec(method="uarn", space=None, **overrides):
    """Return the specification of a study with 9 steps per run. `overrides` replace its fields."""
    space = space or load_default_space(method)
    fields = {
        "objective": "accuracy",
        "first_rung": 2,
        "trials": 20,
        "confirm": 2,
        "inferred_defaults": {},
        "command": "again",
        "id": "x",
        "versions": {},
        "fingerprint": "f",
        "sizes": dict(SPLIT_SIZES),
        "data_paths": DataPaths(),
        "default_space": load_default_space(method),
    }
    reference_config = Config.parse({"method": method, "steps": 9} | space.fixed)
    return StudySpec(reference_config, space, **fields | overrides)


def create_search_queue(spec, store=None, slots=1, **queue_options):
    """Return a queue for `slots` concurrent runs of `spec`. The default `store` is in memory."""
    store = store or RunStore(Path(":memory:"), write=True)
    queue = RunQueue(store, SearchPlanner(spec), **queue_options)
    queue.set_slot_count(slots)
    return queue


def score_by_lr(run, step):
    """Return a score that peaks at lr 0.03 and rises with `step`."""
    return 0.9 - 0.3 * np.log10(run.config.settings["lr"] / 0.03) ** 2 - 0.02 * (9 - step)


def _create_correct_mask(split, accuracy):
    return (np.arange(SPLIT_SIZES[split]) < SPLIT_SIZES[split] * accuracy).tobytes()


def simulate_evaluation(queue, run, score=score_by_lr, test=None):
    """Record the next evaluation of `run`. `test(run)` is its test accuracy (default: `score`)."""
    step, options, masks = run.steps + 1, queue.get_run_options(run), {}
    accuracy = score(run, step)
    is_diverged = accuracy is None
    if not is_diverged and step == run.config.steps:
        if options.evaluate_test:
            masks["test_correct_mask"] = _create_correct_mask(
                "test", test(run) if test else accuracy
            )
        if options.return_val_mask:
            masks["val_correct_mask"] = _create_correct_mask("validation", accuracy)
    scores = {} if is_diverged else {"val_accuracy": float(accuracy)}
    result = EvaluationResult(step, scores, is_diverged, step, "n", "cpu", "float32", 1, **masks)
    queue.record_result(run, result)


def simulate_runs(queue, score=score_by_lr, test=None, evaluations=10**9):
    """Evaluate the slots round-robin, at most `evaluations` times in all, and return `queue`."""
    while evaluations > 0:
        while len(queue.running_trials) < queue.slot_count and queue.dequeue_run():
            pass
        if not queue.running_trials:
            break
        for trial in sorted(queue.running_trials)[:evaluations]:
            simulate_evaluation(queue, queue.runs[trial], score, test)
            evaluations -= 1
    return queue


def create_stored_study(directory, spec, score=score_by_lr, with_sensitivity=True, **options):
    """Write a simulated study, without its report. `options` are passed to `simulate_runs`."""
    (directory := Path(directory)).mkdir()
    (directory / "study.yaml").write_text(spec.dump())
    with RunStore(Path(":memory:"), write=True) as store:
        simulate_runs(create_search_queue(spec, store), score, **options).store.flush()
        table_export.write_tables(directory, spec, store, with_sensitivity)
        (directory / "study.db").write_bytes(store.connection.serialize())
    return directory
