"""torch.compile and CUDA graphs. Each run first verifies them against its own eager steps."""

import time
from functools import partial

import torch
from torch import Tensor

from trainables.config import Config
from trainables.data.splits import DataSplits
from trainables.errors import format_exception_line
from trainables.training import devices
from trainables.training.context import WorkerContext
from trainables.training.cuda_graph import CudaGraphTrainer, get_graph_key
from trainables.training.trainer import Trainer

# A graph replays the eager kernels, whereas compiled kernels round to bfloat16 at other points.
GRAPH_TOLERANCE, COMPILED_TOLERANCE = 0.02, 0.3
TENSOR_TOLERANCE_FACTOR = 25  # a single tensor's error may be this multiple of the tolerance
MIN_SECONDS_TO_COMPILE = 600  # of eager training: a 10% speedup then repays a minute of compiling
# Of GPU memory, for one step: verification needs twice as much, and four runs may share a GPU.
MAX_GRAPH_MEMORY_FRACTION = 0.1
# Scales the classifier's weights during verification, so that confidence-masked losses are active.
CLASSIFIER_SCALE = 100

State = dict[str, Tensor]


def _clone_state(trainer: Trainer) -> State:
    return {name: tensor.clone() for name, tensor in trainer.state_dict().items()}


def _run_step_from_state(trainer: Trainer, state: State, step: int) -> State:
    trainer.load_state_dict(state)
    trainer.method.train()
    trainer.prepare_step(step)
    with trainer.random_state.activate():
        trainer.run_step()
    return _clone_state(trainer)


def compute_relative_error(eager: Trainer, accelerated: Trainer, state: State) -> float:
    """Run two steps from `state` with both trainers, and return the mean error of the updates.

    Each tensor's error is relative to the norm of its eager update.
    """
    errors = []
    for step in (eager.config.steps // 10, eager.config.steps // 2):
        expected_state = _run_step_from_state(eager, state, step)
        actual_state = _run_step_from_state(accelerated, state, step)
        if not all(tensor.isfinite().all() for tensor in expected_state.values()):
            break
        for name, expected in expected_state.items():
            previous, actual = state[name], actual_state[name]
            if expected.is_floating_point():
                update_norm = (expected - previous).norm() + 1e-5 * expected.norm() + 1e-30
                errors.append((actual - expected).norm() / update_norm)
            elif expected.equal(previous) != actual.equal(previous):  # e.g. a generator is stuck
                return float("inf")
        state = expected_state
    relative = torch.stack(errors or [torch.tensor(torch.inf)])
    return torch.maximum(relative.mean(), relative.max() / TENSOR_TOLERANCE_FACTOR).item()


def _fits_graph_memory_limit(trainer: Trainer) -> bool:
    """A step that exceeds the limit is large enough to saturate the GPU without a graph."""
    if trainer.method.network.is_launch_bound or trainer.device.type != "cuda":
        return True
    trainer.step = 0
    trainer.train_until(1)  # cuDNN benchmarks its kernels, in memory that later steps do not need
    torch.cuda.reset_peak_memory_stats()
    with trainer.random_state.activate():
        trainer.run_step()
    step_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return step_bytes < MAX_GRAPH_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]


def _capture_trainer(eager: Trainer, initial_state: State, context: WorkerContext) -> Trainer:
    graphed, context.idle_trainer = context.idle_trainer, None
    if not graphed or get_graph_key(graphed) != get_graph_key(eager):
        graphed = None  # frees its GPU memory before the next capture
        if not _fits_graph_memory_limit(eager):
            return eager
        graphed = CudaGraphTrainer(eager)
    graphed.load_settings(eager)
    eager.load_state_dict(initial_state)
    eager.method.network.classifier.weight.data *= CLASSIFIER_SCALE
    if not (error := compute_relative_error(eager, graphed, _clone_state(eager))) < GRAPH_TOLERANCE:
        raise RuntimeError(f"the CUDA graph differs from eager steps by {error:.0%}")
    return graphed


def _measure_seconds_per_step(trainer: Trainer) -> float:
    trainer.step = 0
    trainer.train_until(min(3, trainer.config.steps))
    trainer.step, start = 0, time.perf_counter()
    trainer.train_until(min(10, trainer.config.steps))  # synchronizes with the device at its end
    return (time.perf_counter() - start) / trainer.step


def _compile_trainer(eager: Trainer, initial_state: State) -> Trainer:
    if eager.method.network.is_launch_bound:
        return eager
    eager_seconds = _measure_seconds_per_step(eager)
    if eager_seconds * eager.config.steps < MIN_SECONDS_TO_COMPILE:
        return eager
    compiled = Trainer(eager.config, eager.data, eager.device, eager.image_cache)
    compiled.method.network.compile_backbone()
    if not (error := compute_relative_error(eager, compiled, initial_state)) < COMPILED_TOLERANCE:
        raise RuntimeError(f"compiled steps differ from eager steps by {error:.0%}")
    return compiled if _measure_seconds_per_step(compiled) < eager_seconds else eager


def accelerate_trainer(eager: Trainer, context: WorkerContext) -> Trainer:
    """Return a faster trainer in the state of `eager`, or `eager` if none passes verification.

    The result reuses the idle CUDA graph of `context` if that is compatible. A failed acceleration
    is reported in the result's `warning`.
    """
    initial_state, trainer, warning = _clone_state(eager), eager, None
    for accelerate in (_compile_trainer, partial(_capture_trainer, context=context)):
        try:
            trainer = accelerate(trainer, initial_state)
        except Exception as error:  # the compiler raises many types, and eager steps may still work
            warning = f"a run falls back to slower steps ({format_exception_line(error)})."
            trainer.method.zero_grad()
    trainer.warning = warning
    trainer.load_state_dict(initial_state)
    return trainer


def create_trainer(
    config: Config, data: DataSplits, device: torch.device, context: WorkerContext
) -> Trainer:
    """Return a trainer at step 0, accelerated if `device` is a GPU and `engine` is `auto`."""
    trainer = Trainer(config, data, device, context.image_cache)
    if device.type != "cuda":
        return trainer
    # Cached features are gathered on the host, which a graph cannot capture.
    if trainer.settings.engine == "auto" and not trainer.features:
        # cuDNN caches the kernels that it selects, and evaluation does not need benchmarking.
        torch.backends.cudnn.benchmark = True
        trainer = accelerate_trainer(trainer, context)
        torch.backends.cudnn.benchmark = False
    context.idle_trainer = None  # frees a graph that this run does not use
    devices.reset_gpu_memory_stats()
    return trainer
