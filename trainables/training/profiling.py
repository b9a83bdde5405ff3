"""A dry run before the first trial, which validates a config and estimates its time and memory."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainables.config import EVALUATION_COUNT, Config
from trainables.data.splits import LABELED_SETS, DataSplits
from trainables.errors import UserError, format_exception_line
from trainables.plugins.loader import translate_plugin_errors
from trainables.plugins.validation import validate_method
from trainables.registry import METHODS
from trainables.settings import FROZEN_RECIPE
from trainables.training import devices
from trainables.training.trainer import Trainer

MAX_CPU_BATCH_PIXELS = 2**19  # on a CPU, time and memory are linear in the batch size
PROCESS_BYTES = 0.8 * 2**30  # torch, timm and Ray
# A dry run of the frozen recipe repeats a few images of each set.
DISTINCT_IMAGE_COUNT, MAX_SAMPLE_SIZE = 2, 2000
MEMORY_OVERHEAD = 1.5  # factor on activations, for intermediate gradients and heap fragmentation


class ResourceEstimate(NamedTuple):
    seconds_per_step: float  # on one thread, including the amortized evaluation time
    memory_bytes: float  # host memory
    gpu_count: int


def profile_training(config: Config, data: DataSplits, label_free: bool) -> ResourceEstimate:
    """Train `config` for two steps, and extrapolate the resources of a full run.

    `label_free` adds the cost of label-free scores to every evaluation. Raises `UserError` if the
    config or its plug-in cannot train.
    """
    torch.set_num_threads(1)
    if config.recipe == FROZEN_RECIPE:  # the features of all images are extracted later
        sets = {name: getattr(data, name) for name in ("target", *LABELED_SETS)}
        indices = np.arange(MAX_SAMPLE_SIZE) % DISTINCT_IMAGE_COUNT
        data = replace(data, **{name: items[indices[: len(items)]] for name, items in sets.items()})
    try:
        if config.method not in METHODS:
            with translate_plugin_errors(config.method):
                validate_method(_create_small_trainer(config, data))
        return _measure_resources(config, data, label_free)
    except (AssertionError, RuntimeError) as error:  # out of memory, or an invalid input size
        raise UserError(_describe_failure(config, error)) from None
    finally:
        devices.release_free_memory()


def _describe_failure(config: Config, error: Exception) -> str:
    settings = config.build_settings()
    message = (
        f"training fails with these settings (backbone={settings.backbone}, "
        f"image_size={settings.image_size}, batch_size={settings.batch_size}): "
        f"{format_exception_line(error).rstrip(':. ')}."
    )
    if "memory" in str(error):
        return message
    import timm

    pretrained_config = timm.models.get_pretrained_cfg(settings.backbone)
    if pretrained_config and (size := pretrained_config.input_size[-1]) != settings.image_size:
        message += f" That backbone expects {size} pixels: try --set image_size={size}."
    return message


def _create_small_trainer(config: Config, data: DataSplits) -> Trainer:
    settings, has_gpu = config.build_settings(), bool(devices.find_usable_gpus())
    uses_full_batch_size = has_gpu or config.recipe == FROZEN_RECIPE
    max_batch_size = (
        4096 if uses_full_batch_size else max(2, MAX_CPU_BATCH_PIXELS // settings.image_size**2)
    )
    reduced = config.apply_overrides({"batch_size": min(settings.batch_size, max_batch_size)})
    device = torch.device("cpu") if config.recipe == FROZEN_RECIPE else None  # as its trials do
    return Trainer(replace(reduced, steps=3), data, device)


def _measure_resources(config: Config, data: DataSplits, label_free: bool) -> ResourceEstimate:
    trainer, activation_bytes = _create_small_trainer(config, data), {}
    batch_size, gpu_count = trainer.settings.batch_size, len(devices.find_usable_gpus())

    def record_activation(tensor: Tensor) -> Tensor:
        activation_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_activation, lambda tensor: tensor):
        trainer.train_until(1)
    start = time.perf_counter()
    trainer.train_until(2)
    step_seconds = time.perf_counter() - start
    target_sample = trainer.inputs.sample_target_images()
    trainer.model.predict(target_sample[:batch_size])  # warm-up
    start = time.perf_counter()
    trainer.model.predict(target_sample[:batch_size])[0].sum().item()
    seconds_per_image = (time.perf_counter() - start) / min(batch_size, len(target_sample))

    image_count = EVALUATION_COUNT * (len(data.validation) + len(data.source_validation))
    image_count += (EVALUATION_COUNT if label_free else 1) * len(target_sample)
    parameter_bytes = 2 * sum(tensor.nbytes for tensor in trainer.method.parameters())  # and grad
    parameter_bytes += sum(tensor.nbytes for tensor in trainer.optimizer.get_state_tensors())
    batch_scale = config.build_settings().batch_size / batch_size
    step_bytes = parameter_bytes + MEMORY_OVERHEAD * batch_scale * sum(activation_bytes.values())
    return ResourceEstimate(
        step_seconds * batch_scale + seconds_per_image * image_count / config.steps,
        PROCESS_BYTES + (0 if gpu_count else step_bytes),
        gpu_count,
    )
