"""Ray Tune as the executor: one `Tuner.fit()` for a whole queue, so that workers are reused."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError, RayTaskError
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from trainables.config import CheckpointStore
from trainables.data.splits import DataSplits
from trainables.tune import RESOURCES_KEY, RESULT_KEY, RUN_OPTIONS_KEY, Trial
from tuner.execution.dispatcher import Dispatcher, log_run_failure


# These two functions are the only users of Tune's undocumented attributes.
def _get_actor(trial: TuneTrial) -> Any:
    return trial.temporary_state.ray_actor


def _read_error(trial: TuneTrial) -> tuple[BaseException | str, str]:
    """Return the trial's exception, or Tune's message if it has none, and the full traceback."""
    # `get_pickled_error` reads from the storage path, to which Tune has not copied the file yet.
    traceback_text = Path(trial.error_file).read_text().partition("\n")[2]
    if trial.pickled_error_file:  # written by Tune, in this job's temporary directory
        return pickle.loads(Path(trial.pickled_error_file).read_bytes()), traceback_text
    return traceback_text, traceback_text


class _StopTuning(BaseException):
    """Leaves `fit` immediately. For an `Exception`, Tune would first wait for its workers."""


@contextmanager
def _stop_tuning_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _StopTuning from error


class _DispatcherHook:
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def __getstate__(self) -> dict:
        return {}  # Tune pickles its hooks for `Tuner.restore`, which is never used


class _QueueSearcher(_DispatcherHook, Searcher):
    def suggest(self, trial_id: str) -> Any:
        with _stop_tuning_on_error():
            assignment = self.dispatcher.admit_next_run(trial_id)
        if not assignment:
            if not self.dispatcher.assignments:
                raise _StopTuning  # every run is stored, so Tune need not save its own state
            return None
        run, resources = assignment
        # Ray leaves all GPUs visible to a run that asks for none.
        options = replace(self.dispatcher.queue.get_run_options(run), use_gpu=bool(resources.gpu))
        return {
            **run.config.to_flat_dict(),
            RUN_OPTIONS_KEY: options,
            RESOURCES_KEY: tuple(resources),
        }

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_ResultStopper` has already recorded the result."""


class _ResultStopper(_DispatcherHook, tune.Stopper):
    """Records results. Only a stopper receives every result; searchers and schedulers do not."""

    @_stop_tuning_on_error()
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        # It is removed, because Tune would keep the weights in it until the end.
        return self.dispatcher.record_result(trial_id, result.pop(RESULT_KEY))

    @_stop_tuning_on_error()
    def stop_all(self) -> bool:
        if not self.dispatcher.should_continue():
            raise _StopTuning
        return False


class _NewestFirstScheduler(FIFOScheduler):
    """Gives a freed worker to the run that was created for it.

    Tune would give it to the oldest pending run, and kill the worker that was starting for that
    run. If runs end faster than a process starts, no new worker would ever become ready.
    """

    newest_trial: TuneTrial | None = None

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self.newest_trial = trial

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        """Tune itself starts any other pending trials."""
        trial, self.newest_trial = self.newest_trial, None
        return trial


class _EventCallback(_DispatcherHook, tune.Callback):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self.actors: dict[str, Any] = {}

    @_stop_tuning_on_error()
    def on_step_begin(self, iteration: int, trials: list, **info: Any) -> None:
        self.dispatcher.poll_cluster()
        for trial_id in self.dispatcher.get_runs_to_migrate():
            if actor := self.actors.pop(trial_id, None):
                ray.kill(actor)  # the run is then retried like any that lost its worker

    def on_trial_start(self, iteration: int, trials: list, trial: TuneTrial, **info: Any) -> None:
        self.dispatcher.record_start(trial.trial_id)
        self.actors[trial.trial_id] = _get_actor(trial)

    def on_trial_complete(self, iteration: int, trials: list, trial: TuneTrial, **_: Any) -> None:
        self.actors.pop(trial.trial_id, None)

    @_stop_tuning_on_error()
    def on_trial_error(self, iteration: int, trials: list, trial: TuneTrial, **info: Any) -> None:
        self.actors.pop(trial.trial_id, None)
        error, traceback_text = _read_error(trial)
        log_run_failure(self.dispatcher.assignments[trial.trial_id][0], traceback_text)
        cause = error.cause if isinstance(error, RayTaskError) else error
        is_run_error = cause is not error and not isinstance(cause, RayError)
        self.dispatcher.record_failure(trial.trial_id, cause, is_run_error)


def _create_placement_group(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    cpu, gpu, memory = config[RESOURCES_KEY]
    return tune.PlacementGroupFactory([{"CPU": cpu, "GPU": gpu, "memory": int(memory)}])


def run_tuner(
    dispatcher: Dispatcher,
    load_data: Callable[[], DataSplits],
    checkpoint_store: CheckpointStore | None,
    temp_directory: Path,
) -> None:
    """Execute the dispatcher's runs as Tune trials, until none is left or it says to stop.

    Args:
        dispatcher: Supplies the runs and receives their results.
        load_data: Called on each worker to get the images.
        checkpoint_store: Where workers save the checkpoints of long runs.
        temp_directory: Receives Tune's own experiment files, which are not needed afterward.
    """
    trainable = tune.with_parameters(Trial, data=load_data, checkpoint_store=checkpoint_store)
    tuner = tune.Tuner(
        tune.with_resources(trainable, _create_placement_group),
        tune_config=tune.TuneConfig(
            search_alg=_QueueSearcher(dispatcher),
            scheduler=_NewestFirstScheduler(),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=temp_directory.name,
            storage_path=str(temp_directory),
            stop=_ResultStopper(dispatcher),
            callbacks=[_EventCallback(dispatcher)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )
    try:
        tuner.fit()
    except _StopTuning as stop:
        if stop.__cause__:
            raise stop.__cause__ from None
