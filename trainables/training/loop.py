"""The training loop that every command and the Ray Tune trainable use."""

import math
import platform
from collections.abc import Iterator

import torch
from torch import Tensor

from trainables.config import (
    EVALUATION_COUNT,
    CheckpointStore,
    Config,
    EvaluationResult,
    RunOptions,
)
from trainables.data.splits import DataSplits
from trainables.training import devices, label_free
from trainables.training.acceleration import create_trainer
from trainables.training.checkpoints import Checkpointer
from trainables.training.context import WorkerContext
from trainables.training.cuda_graph import CudaGraphTrainer
from trainables.training.trainer import Evaluation, Trainer, compute_balanced_accuracy
from trainables.training.visualization import collect_visualization_data


def train(
    config: Config,
    data: DataSplits,
    run_options: RunOptions,
    checkpoint_store: CheckpointStore | None = None,
    context: WorkerContext | None = None,
) -> Iterator[EvaluationResult]:
    """Train `config` on `data` until the last step, or until the run diverges.

    Args:
        config: The method, hyperparameters, step count and seed.
        data: The training, validation and test sets.
        run_options: The resources to use, and the outputs to add to the last result.
        checkpoint_store: Where to resume from and to save checkpoints. None disables both.
        context: Lets consecutive runs reuse uploaded images and a CUDA graph. Close the iterator
            of an unfinished run to release its graph.

    Yields:
        The result of each evaluation. A resumed run first repeats those in its checkpoint.
    """
    torch.set_num_threads(run_options.threads)
    context = context or WorkerContext()
    device = devices.select_device() if run_options.use_gpu else torch.device("cpu")
    trainer = create_trainer(config, data, device, context)
    checkpointer = Checkpointer(trainer, checkpoint_store)
    evaluation_steps = {
        math.ceil(config.steps * number / EVALUATION_COUNT)
        for number in range(1, EVALUATION_COUNT + 1)
    }.union(run_options.rungs)
    try:
        yield from checkpointer.results
        for step in sorted(step for step in evaluation_steps if step > trainer.step):
            torch.set_num_threads(run_options.threads)  # an interleaved run may have changed it
            with trainer.random_state.activate():
                result = _train_and_evaluate(trainer, step, run_options, checkpointer)
            checkpointer.results.append(result)
            yield result
            if result.diverged:
                return
    finally:
        if isinstance(trainer, CudaGraphTrainer):
            context.idle_trainer = trainer


def _to_bytes(tensor: Tensor | None) -> bytes | None:
    return None if tensor is None else tensor.cpu().numpy().tobytes()


def _train_and_evaluate(
    trainer: Trainer, step: int, options: RunOptions, checkpointer: Checkpointer
) -> EvaluationResult:
    model, data, is_last = trainer.model, trainer.inputs, step == trainer.config.steps
    losses = trainer.train_until(step, checkpointer.save_if_due)
    is_finite = all(map(math.isfinite, losses.values()))
    scores, val_mask, predictions = (
        trainer.evaluate(is_last or options.label_free) if is_finite else Evaluation({})
    )
    if "diversity" in scores:
        scores["label_free"] = label_free.compute_score(
            scores, len(data.classes), options.label_free_scoring, len(data.source_validation)
        )
    is_complete = bool(scores) and is_last
    test_mask = test_balanced_accuracy = None
    if is_complete and options.evaluate_test and data.test:
        test_mask = trainer.compute_correct_mask(data.test)
        test_balanced_accuracy = compute_balanced_accuracy(test_mask, data.test).item()
    returns_val_mask = is_complete and (options.return_val_mask or options.evaluate_test)
    returns_visualization = is_complete and options.return_visualization_data
    returns_weights = is_complete and options.return_weights
    if returns_weights or returns_visualization:
        model.load_frozen_backbone(trainer.data)
    return EvaluationResult(
        step,
        scores={f"loss_{name}": loss for name, loss in losses.items()} | scores,
        diverged=not scores,
        predictions=_to_bytes(predictions) if is_last and options.label_free else None,
        val_correct_mask=_to_bytes(val_mask) if returns_val_mask else None,
        test_correct_mask=_to_bytes(test_mask),
        test_balanced_accuracy=test_balanced_accuracy,
        weights=model.serialize_weights() if returns_weights else None,
        visualization_data=(collect_visualization_data(trainer) if returns_visualization else None),
        seconds=checkpointer.get_elapsed_seconds(),
        node=platform.node(),
        device=trainer.device.type,
        precision=model.precision,
        threads=options.threads,
        gpu_bytes=devices.get_gpu_memory_usage(trainer.device),
        warning=checkpointer.warning or trainer.warning,
    )
