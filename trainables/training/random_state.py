"""A trainer's private state of torch's default random number generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class RandomState:
    """Dropout, weight initialization and plug-ins draw from the process-wide default generators.

    `activate` swaps this state into them, which isolates the trainers of one thread.

    Attributes:
        generators: The generators that currently store this state, that of `device` last.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._defaults = [torch.default_generator]
        if device.type == "cuda":
            index = torch.cuda.current_device()  # initializes CUDA, which fills default_generators
            self._defaults.append(torch.cuda.default_generators[index])
        self._private = [
            torch.Generator(default.device).manual_seed(seed) for default in self._defaults
        ]
        self.generators = self._private

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Use this state in the default generators, and restore theirs on exit. Reentrant."""
        previous = self.generators
        self._move_state(self._defaults)
        try:
            yield
        finally:
            self._move_state(previous)

    def _move_state(self, destinations: list[torch.Generator]) -> None:
        """Exchange the states of `self.generators` and `destinations`."""
        for source, destination in zip(self.generators, destinations, strict=True):
            displaced_state = destination.get_state()
            destination.set_state(source.get_state())
            source.set_state(displaced_state)
        self.generators = destinations
