"""TensorBoard event files, with each run's learning curves and hyperparameters.

A file is never rewritten. Each export adds one with a run's new evaluations, which TensorBoard
reads in the order of their names.
"""

import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tuner import filesystem
from tuner.storage.run_store import Evaluation, Run
from tuner.storage.study_spec import TENSORBOARD_DIRECTORY

MAX_RUNS = 1000  # TensorBoard is unusable with more
FILE_PREFIX, LAST_FILE_SUFFIX = "events.out.tfevents.", ".end"


def _encode_events(run: Run, evaluations: Sequence[Evaluation], is_last: bool) -> Iterator[bytes]:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import masked_crc32c
    from tensorboardX.summary import hparams

    summaries: list[tuple[int, Any]] = [
        (step, Summary(value=[{"tag": tag, "simple_value": x} for tag, x in scores.items()]))
        for _, step, scores in evaluations
    ]
    if is_last:
        values = run.config.to_flat_dict() | {"phase": run.phase, "state": run.state}
        summaries += [(run.steps, item) for item in hparams(values, {"objective": run.objective})]
    for step, summary in summaries:
        event = Event(wall_time=run.ended_at or time.time(), step=step, summary=summary)
        record = event.SerializeToString()
        for part in (struct.pack("<Q", len(record)), record):  # the TFRecord format
            yield part + struct.pack("<I", masked_crc32c(part))


def write_event_files(
    directory: Path, runs: Sequence[Run], evaluations: Iterable[Evaluation]
) -> None:
    """Add the `evaluations` of `runs` that the study `directory` has not exported yet."""
    by_trial = defaultdict(list)
    for evaluation in evaluations:
        by_trial[evaluation[0]].append(evaluation)
    for run in runs[:MAX_RUNS]:
        run_directory = directory / TENSORBOARD_DIRECTORY / f"{run.trial:04}-{run.phase}"
        last_name = max(
            (path.name for path in run_directory.glob(f"{FILE_PREFIX}[0-9]*")), default=""
        )
        if last_name.endswith(LAST_FILE_SUFFIX):
            continue
        last_step = int(last_name.removeprefix(FILE_PREFIX).partition(".")[0] or 0)
        new = [item for item in by_trial[run.trial] if last_step < item[1] <= run.steps]
        is_last = run.has_ended and run.state != "failed"  # a failed run may be retried
        if new or is_last:
            run_directory.mkdir(parents=True, exist_ok=True)
            name = f"{FILE_PREFIX}{max(run.steps, last_step):08}{LAST_FILE_SUFFIX * is_last}"
            filesystem.write_atomically(run_directory / name, _encode_events(run, new, is_last))
