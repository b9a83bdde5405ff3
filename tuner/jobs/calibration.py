"""The source-only run that calibrates the label-free score before a study's first trial.

The classes of its confident predictions estimate how many classes the target really has, which
distinguishes an imbalanced target from a model that has merged classes.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainables.config import RunOptions
from trainables.errors import UserError
from trainables.registry import get_settings_class
from tuner.analysis.ranking import PlannedRun
from tuner.scheduling.fixed_planner import FixedPlanner
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import RunStore
from tuner.storage.study_spec import StudySpec

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits
    from tuner.execution.executor import Executor

MAX_THREADS = 8

logger = logging.getLogger(__name__)


def calibrate_score(
    spec: StudySpec, data: DataSplits, executor: Executor, study_queue: RunQueue
) -> StudySpec:
    """Return `spec` with its `reference_diversity`, measured within the limits of `study_queue`."""
    # A method's default learning rate can be too low to fit the source in one run.
    config = spec.reference_config.apply_overrides({}, "source-only")
    settings_class = get_settings_class("source-only")
    defaults = settings_class.get_recipe_defaults(config.recipe)
    defaults |= settings_class.get_derived_defaults(config.settings)
    config = config.apply_overrides({"lr": spec.space.fixed.get("lr", defaults["lr"])})
    planner = FixedPlanner([(PlannedRun("final", config), "")], "confident_diversity", RunOptions())
    idle_slots = 1 if executor.cluster else study_queue.slot_count
    threads = max(executor.threads, min(executor.threads * idle_slots, MAX_THREADS))
    logger.info("Training a source-only model, to estimate the number of classes in the target.")
    with RunStore(Path(":memory:"), write=True) as store:
        queue = RunQueue(
            store, planner, threads, study_queue.checkpoint_store, study_queue.deadline
        )
        executor.execute_runs(queue, data, on_tick=lambda: None, is_single_run=True)
    (run,) = queue.runs
    if run.state != "complete" or run.objective is None:
        cause = run.error or "--time ran out"
        raise UserError(
            f"the source-only run that calibrates the label-free score failed: {cause}."
        )
    logger.info(f"The target has an effective {len(data.classes) ** run.objective:.1f} classes.")
    return replace(spec, reference_diversity=run.objective)
