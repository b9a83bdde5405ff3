"""A training step as a CUDA graph, for models whose kernels take longer to launch than to run."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from trainables.config import Config
from trainables.training.trainer import Trainer

Step = Callable[[], None]
# Float settings that are fixed at capture: they determine shapes, or are used as Python numbers.
STATIC_SETTINGS = ("crop", "head_lr", "weight_decay", "temperature")
WARMUP_STEPS = 3


def capture_cuda_graph(step: Step, generators: Sequence[torch.Generator]) -> Step:
    """Return a function that replays the kernels of `step` on the same memory.

    `generators` are the non-default generators that `step` draws from.
    """
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
        for _ in range(WARMUP_STEPS):  # cuDNN selects its kernels
            step()
        # Synchronization is a recoverable error here. During capture it could corrupt CUDA state.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for generator in generators:  # later versions of torch register them automatically
            if generator.device.type == "cuda" and hasattr(graph, "register_generator_state"):
                graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def get_dynamic_settings(config: Config) -> dict[str, float]:
    """Return the settings that a graph reads from tensors, which can change after capture."""
    return {
        name: value
        for name, value in config.settings.items()
        if isinstance(value, float) and name not in STATIC_SETTINGS
    }


def get_graph_key(trainer: Trainer) -> tuple:
    """Return a key that is equal for trainers that can replay the same graph."""
    config, dynamic = trainer.config, get_dynamic_settings(trainer.config)
    static = [(name, value) for name, value in config.settings.items() if name not in dynamic]
    disabled = [name for name, value in dynamic.items() if not value]  # a step may skip their code
    is_compiled = bool(trainer.method.network.compiled_backbone)
    return config.method, static, disabled, is_compiled, trainer.data.fingerprint


class CudaGraphTrainer(Trainer):
    """A trainer for the config of `template` that replays a captured step.

    Its loss weights and thresholds are tensors, so the worker's next run can reuse the graph.
    """

    def __init__(self, template: Trainer) -> None:
        super().__init__(template.config, template.data, template.device, template.image_cache)
        if template.method.network.compiled_backbone:
            self.method.network.compile_backbone()
        self.setting_tensors = tensors = {
            name: torch.tensor(value, device=self.device)
            for name, value in get_dynamic_settings(self.config).items()
        }
        self.method.settings = replace(self.settings, **tensors)  # type: ignore[arg-type]
        self.method.network.dropout.rate = tensors["dropout"]
        for sampler in (self.source, self.target):
            sampler.strengths = {name: tensors[name] for name in sampler.strengths}
        self.prepare_step(0)
        with self.random_state.activate():
            self.replay = capture_cuda_graph(super().run_step, self.get_generators()[1:])

    def run_step(self) -> None:
        self.replay()

    def load_settings(self, other: Trainer) -> None:
        """Adopt the config and data of `other`, which must have the same graph key."""
        self.config, self.settings, self.data = other.config, other.settings, other.data
        for name, value in get_dynamic_settings(other.config).items():
            self.setting_tensors[name].fill_(value)
