"""CUDA graph capture, tested on a CPU with a recorded operator trace in place of the graph.

Like a graph, the trace does not run Python again: scalars are fixed at capture time, and so are
the tensors that it reads and writes.
"""

from dataclasses import replace

import pytest
import torch
from support.training import CPU, shrink_splits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from trainables.config import Config, RunOptions
from trainables.data import batches
from trainables.training import acceleration, cuda_graph, loop, trainer
from trainables.training.context import WorkerContext
from trainables.training.cuda_graph import CudaGraphTrainer
from trainables.training.trainer import Trainer

SYNCHRONIZING_OPERATORS = {
    *("_local_scalar_dense", "nonzero", "equal", "lift_fresh", "masked_select", "is_nonzero")
}
SMALL = {"steps": 6, "batch_size": 8, "precision": "float32", "lr": 0.02, "augment": 0.5}
TIMM = {"backbone": "test_resnet", "weights": "none", "image_size": 64}
CASES = [
    {"method": "uarn", "tau": 0.05, "mu": 30, "lam": 1, "erase": 0.5, "flip": True, "crop": 0.8},
    {"method": "uarn", "tau": 0.05, "transform": "scale", "backbone": "lenet-bn", "balance": True},
    {"method": "htan", "beta": 1, "orth": 1, "nesterov": True, "normalise": "image"},
    {"method": "htan", "games": "joint", "augment": 0, "schedule": "inverse"},
    {"method": "uarn", "tau": 0.05, "nu": 1, "distort": 1, "augment_target": 0.5, "invert": 0.5},
    {"method": "htan", "tau": 0.05, "nu": 1, "distort": 1},
    {"method": "dann"},
    {"method": "source-only"},
    {"method": "uarn", "tau": 0.05, "nu": 1, "bottleneck": 16, **TIMM},
    {"method": "htan", **TIMM},
    {
        "method": "dann",
        "optimizer": "adamw",
        "lr": 1e-3,
        "class_confusion": 1,
        "marginal_entropy": 1,
    },
]


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.split(".")[0] in SYNCHRONIZING_OPERATORS:
            raise RuntimeError(f"{function} synchronizes with the device")
        result = function(*args, **(kwargs or {}))
        self.operations.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        outputs = {}  # id of a recorded output -> its value in this replay
        for function, args, kwargs, recorded in self.operations:
            args, kwargs = tree_map(lambda x: outputs.get(id(x), x), (args, kwargs))
            pairs = zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True)
            outputs.update({id(old): new for old, new in pairs if old is not None})


@pytest.fixture
def graphs(monkeypatch):
    """Replace CUDA graph capture, and return the list of captured graphs."""
    captured = []

    def capture_fake_graph(step, generators):
        with FakeGraph() as graph:
            step()
        captured.append(graph)
        return graph.replay

    monkeypatch.setattr(cuda_graph, "capture_cuda_graph", capture_fake_graph)
    return captured


@pytest.fixture
def context():
    return WorkerContext()


def create_accelerated_trainer(config, data, context, device=CPU):
    """Return a trainer whose graph, if it has one, the next run on `context` may reuse."""
    accelerated = acceleration.accelerate_trainer(Trainer(config, data, device), context)
    if isinstance(accelerated, CudaGraphTrainer):
        context.idle_trainer = accelerated
    return accelerated


def flatten_parameters(module):
    return torch.cat([parameter.detach().reshape(-1) for parameter in module.parameters()])


def assert_matches_eager(config, data, context, device=CPU, tolerance=0.002):
    eager = Trainer(config, data, device)
    initial = flatten_parameters(eager.method)
    accelerated = create_accelerated_trainer(config, data, context, device)
    for step in (2, config.steps):
        expected_losses = pytest.approx(eager.train_until(step), rel=tolerance, abs=1e-5)
        assert accelerated.train_until(step) == expected_losses
    actual, expected = flatten_parameters(accelerated.method), flatten_parameters(eager.method)
    assert (actual - expected).norm() < tolerance * (expected - initial).norm()
    return accelerated


@pytest.mark.parametrize("overrides", CASES)
def test_graph_is_reused_with_other_hyperparameters(demo, graphs, context, overrides):
    first = Config.parse(SMALL | overrides)
    halved = {name: value / 2 for name, value in cuda_graph.get_dynamic_settings(first).items()}
    for config in (first, replace(first.apply_overrides(halved), seed=1, steps=4)):
        assert assert_matches_eager(config, demo, context).warning is None
    assert len(graphs) == 1


@pytest.mark.parametrize("change", [{"weight_decay": 0.5}, {"augment": 0.0}, {"head_lr": 3.0}])
def test_static_setting_change_captures_a_new_graph(demo, graphs, context, change):
    first = Config.parse(SMALL | {"method": "dann"})
    for config in (first, first.apply_overrides(change)):
        assert assert_matches_eager(config, demo, context).warning is None
    assert len(graphs) == 2


def test_train_reuses_a_graph_only_after_its_run_is_closed(demo, graphs, context, monkeypatch):
    def create_trainer(config, data, device, context):
        return acceleration.accelerate_trainer(Trainer(config, data, CPU), context)

    def start_run(seed):
        config = Config.parse(SMALL | {"method": "dann", "seed": seed})
        return loop.train(config, data, RunOptions(), context=context)

    monkeypatch.setattr(loop, "create_trainer", create_trainer)
    data = shrink_splits(demo)
    first = start_run(0)
    expected = [next(first).scores, next(first).scores]
    first.close()
    repeated, concurrent = start_run(0), start_run(1)
    assert next(repeated).scores == expected[0]
    assert len(graphs) == 1
    next(concurrent)
    assert len(graphs) == 2
    assert next(repeated).scores == expected[1]


def test_uploaded_images_give_the_same_batches(demo, graphs, context, monkeypatch):
    config = Config.parse(SMALL | CASES[0])
    expected = Trainer(config, demo, CPU).train_until(6)
    uploaded = [batches.upload_images(images, CPU) for images in (demo.source.images, demo.target)]
    monkeypatch.setattr(trainer, "get_training_images", lambda *_: uploaded)
    assert assert_matches_eager(config, demo, context).warning is None
    assert Trainer(config, demo, CPU).train_until(6) == expected


@pytest.mark.parametrize("stale_name", ["lam", "tau", "dropout", "augment"])
def test_graph_with_a_stale_hyperparameter_is_rejected(demo, graphs, context, stale_name):
    first = Config.parse(SMALL | {"method": "uarn", "tau": 0.99, "lam": 0.001, "batch_size": 32})
    accelerated = create_accelerated_trainer(first, demo, context)
    accelerated.setting_tensors[stale_name] = torch.zeros(())  # the graph does not read this tensor
    changes = {"tau": 0.3, "lam": 10.0, "dropout": 0.1, "augment": 1.0}
    second = assert_matches_eager(first.apply_overrides(changes), demo, context, tolerance=1e-9)
    assert "differs from eager steps" in second.warning


def test_graph_that_skips_one_parameter_is_rejected(demo, graphs, context):
    config = Config.parse(SMALL | {"method": "htan", "backbone": "lenet-bn"})
    accelerated = create_accelerated_trainer(config, demo, context)
    bias = accelerated.method.network.classifier.bias

    def replay_without_bias_update():
        original = bias.clone()
        graphs[0].replay()
        bias.data.copy_(original)

    accelerated.replay = replay_without_bias_update
    assert "differs" in create_accelerated_trainer(config, demo, context).warning


def test_failed_capture_falls_back_to_eager_with_a_warning(demo, graphs, context, monkeypatch):
    get_batch = Trainer.get_batch
    monkeypatch.setattr(Trainer, "get_batch", lambda self: (self.ramp.item(), get_batch(self))[1])
    fallback = assert_matches_eager(Config.parse(SMALL | CASES[0]), demo, context, tolerance=1e-9)
    assert "synchronizes with the device" in fallback.warning


@pytest.mark.parametrize("min_seconds", [0, 600])
def test_backbone_is_compiled_only_for_long_runs_and_only_if_it_matches_eager(
    demo, graphs, context, monkeypatch, min_seconds
):
    monkeypatch.setattr(acceleration, "MIN_SECONDS_TO_COMPILE", min_seconds)
    monkeypatch.setattr(torch, "compile", lambda forward, **_: lambda inputs: forward(-inputs))
    config = Config.parse(SMALL | TIMM | {"method": "dann"})
    accelerated = assert_matches_eager(config, demo, context)
    assert isinstance(accelerated, CudaGraphTrainer)
    assert not accelerated.method.network.compiled_backbone
    if min_seconds:
        assert accelerated.warning is None
    else:
        assert "compiled steps differ" in accelerated.warning


def test_compiled_backbone_is_captured(demo, graphs, context, monkeypatch):
    step_seconds = iter([1000.0, 1.0, 1.0])  # eager, compiled, and eager in a short run
    monkeypatch.setattr(acceleration, "_measure_seconds_per_step", lambda _: next(step_seconds))
    monkeypatch.setattr(torch, "compile", lambda forward, **_: forward)
    config = Config.parse(SMALL | TIMM | {"method": "dann"})
    for is_compiled in (True, False):
        accelerated = assert_matches_eager(config, demo, context)
        assert accelerated.warning is None
        assert bool(accelerated.method.network.compiled_backbone) == is_compiled
    assert len(graphs) == 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.parametrize("overrides", CASES)
def test_cuda_graph_matches_eager(demo, context, overrides, precision):
    config = Config.parse(SMALL | overrides | {"precision": precision})
    device = torch.device("cuda")
    assert acceleration.create_trainer(config, demo, device, context).warning is None
    assert isinstance(assert_matches_eager(config, demo, context, device, 0.1), CudaGraphTrainer)
