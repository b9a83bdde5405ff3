"""Checks a plug-in before the first trial, including for defects that raise no exception."""

import torch
from torch import Tensor

from trainables.errors import UserError, add_error_context, format_list
from trainables.method import Move
from trainables.training.trainer import MAX_LOSS_TERMS, Trainer


def _run_checked_step(trainer: Trainer) -> None:
    method = trainer.method

    def update(*moves: Move) -> None:
        for move in moves:
            has_module_list = isinstance(move, Move) and isinstance(move.modules, list | tuple)
            if not (has_module_list and set(move.modules) <= set(method.children())):
                raise UserError(
                    "call update(Move(loss, [self.network, ...])) with a list of modules that "
                    "are attributes of the method."
                )
        trainer.optimizer(*moves)

    trainer.prepare_step(1)
    terms = method.step(trainer.get_batch(), update)
    if not (isinstance(terms, dict) and 0 < len(terms) <= MAX_LOSS_TERMS):
        raise UserError(f"step must return a dict of 1 to {MAX_LOSS_TERMS} named losses.")
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.ndim:
            raise UserError(f"step must return {name!r} as a scalar tensor.")


def _check_parameter_updates(trainer: Trainer) -> None:
    method = trainer.method
    if direct_names := [name for name, _ in method.named_parameters(recurse=False)]:
        raise UserError(f"a Move updates only modules, so put {direct_names[0]} in a module.")
    trainable = {
        name: (parameter, parameter.clone())
        for name, parameter in method.named_parameters()
        if parameter.requires_grad
    }
    _run_checked_step(trainer)
    trainer.train_until(2)
    updated = {name.partition(".")[0] for name, pair in trainable.items() if not torch.equal(*pair)}
    if unchanged := sorted({name.partition(".")[0] for name in trainable} - updated):
        raise UserError(
            f"step never updates {format_list(unchanged)}. List each module in a Move, or freeze "
            "it with requires_grad_(False)."
        )


def validate_method(trainer: Trainer) -> None:
    """Call every hook of `trainer.method`, and raise `UserError` if its step is invalid."""
    model, images = trainer.model, trainer.data.sample_target_images()[:8]
    with trainer.random_state.activate():
        with add_error_context(trainer.config.method):
            _check_parameter_updates(trainer)
        model.load_frozen_backbone(trainer.data)
        probabilities, _ = model.predict(images)
        for labels in (None, probabilities.argmax(1)):
            for score in model.method.diagnose(probabilities, labels).values():
                score.item()
        with torch.no_grad():
            model.method.explain(next(model.iterate_input_batches(images)))
    model.serialize_weights()
