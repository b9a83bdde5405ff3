"""The resources that consecutive runs of one worker reuse."""

from functools import lru_cache
from typing import TYPE_CHECKING

from trainables.data import loading

if TYPE_CHECKING:  # the driver imports this module, and must not import torch
    from trainables.data.batches import ImageCache
    from trainables.training.cuda_graph import CudaGraphTrainer


class WorkerContext:
    """Caches that shorten the start of a run and never change its result.

    Attributes:
        load_splits: `loading.load_splits`, with its last result cached.
        image_cache: The training images that were last uploaded to the GPU.
        idle_trainer: The CUDA graph of a run that has ended. A run removes it from the context
            while using it, so two live runs never share one.
    """

    def __init__(self) -> None:
        self.load_splits = lru_cache(maxsize=1)(loading.load_splits)
        self.image_cache: ImageCache = {}
        self.idle_trainer: CudaGraphTrainer | None = None
