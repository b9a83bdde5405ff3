"""The event files of a study."""

import struct
from pathlib import Path

import pytest
from support.simulation import create_search_queue, create_spec, simulate_runs
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

from tuner.analysis.tensorboard_export import write_event_files


def read_values(run_directory):
    """Yield (step, summary value) for each event, in the order in which TensorBoard reads them."""
    for path in sorted(run_directory.iterdir()):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            yield from ((event.step, value) for value in event.summary.value)


def test_repeated_exports_write_each_evaluation_once_and_then_the_hyperparameters():
    queue = create_search_queue(create_spec(trials=1, confirm=0))
    for evaluation_count in (4, 0, 5, 0):
        simulate_runs(queue, lambda run, step: step / 10, evaluations=evaluation_count)
        write_event_files(Path(), queue.runs, queue.store.load_evaluations())
    values = list(read_values(Path("tensorboard/0000-search")))
    curve = [(step, value.simple_value) for step, value in values if value.tag == "val_accuracy"]
    assert curve == [(step, pytest.approx(step / 10)) for step in range(1, 10)]
    (start,) = (value for _, value in values if value.tag.endswith("session_start_info"))
    info = HParamsPluginData.FromString(start.metadata.plugin_data.content).session_start_info
    assert (info.hparams["lr"].number_value, info.hparams["state"].string_value) == (
        0.01,
        "complete",
    )
