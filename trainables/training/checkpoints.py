"""Periodic checkpoints, from which an interrupted run resumes with identical results."""

import json
import time

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from trainables.config import CHECKPOINT_SECONDS, CheckpointStore, EvaluationResult
from trainables.serialization import from_stored, to_stored
from trainables.training.trainer import Trainer

MAX_SAVE_TIME_FRACTION = 0.02  # of a run's wall-clock time
METADATA_KEY = "about"
RESULT_KEYS = {
    "step": "step",
    "scores": "scores",
    "diverged": "diverged",
    "seconds": "seconds",
    "node": "node",
    "device": "device",
    "precision": "precision",
    "threads": "threads",
    "test_hits": "test_correct_mask",
    "test_balanced_accuracy": "test_balanced_accuracy",
    "val_hits": "val_correct_mask",
    "answers": "predictions",
    "weights": "weights",
    "exhibits": "visualization_data",
    "gpu_bytes": "gpu_bytes",
    "trouble": "warning",
}


class Checkpointer:
    """Restores `trainer` from `store` on construction, and saves it periodically.

    A checkpoint includes the evaluation results so far, because the driver may have missed some.
    An I/O error sets `warning` and does not fail the run.
    """

    def __init__(self, trainer: Trainer, store: CheckpointStore | None) -> None:
        self.trainer, self.store, self.name = trainer, store, trainer.config.compute_digest()
        # Generator states are specific to a device type, and a run must not mix precisions.
        self.device_key = f"{trainer.device.type} {trainer.model.precision}"
        self.results: list[EvaluationResult] = []
        self.start_time = time.monotonic()
        self.next_save_time = self.start_time + CHECKPOINT_SECONDS
        self.warning: str | None = None
        try:
            if store and (content := store.read(self.name)):
                self._restore_state(load(content))
        except (OSError, SafetensorError) as error:
            self.warning = f"a run restarts because its checkpoint cannot be read: {error}"

    def get_elapsed_seconds(self) -> float:
        """Return the run's wall-clock time, including the time before it was resumed."""
        return time.monotonic() - self.start_time

    def _restore_state(self, state: dict[str, torch.Tensor]) -> None:
        metadata = json.loads(state.pop(METADATA_KEY).numpy().tobytes())
        if metadata["device"] == self.device_key:
            self.trainer.load_state_dict(state)
            self.results = [
                EvaluationResult(**from_stored(stored, RESULT_KEYS))
                for stored in metadata["reports"]
            ]
            self.start_time -= metadata["seconds"]

    def save_if_due(self) -> None:
        """Save a checkpoint if the interval has elapsed. A slow save lengthens the interval."""
        if not self.store or (save_start := time.monotonic()) < self.next_save_time:
            return
        metadata = {
            "device": self.device_key,
            "seconds": self.get_elapsed_seconds(),
            "reports": [to_stored(result, RESULT_KEYS) for result in self.results],
        }
        state = {
            name: tensor.cpu().contiguous() for name, tensor in self.trainer.state_dict().items()
        }
        encoded_metadata = bytearray(json.dumps(metadata).encode())
        state[METADATA_KEY] = torch.frombuffer(encoded_metadata, dtype=torch.uint8)
        try:
            self.store.write(self.name, save(state))
        except OSError as error:
            self.warning = f"training continues, but checkpoints cannot be saved: {error}"
        min_interval = (time.monotonic() - save_start) / MAX_SAVE_TIME_FRACTION
        self.next_save_time = save_start + max(CHECKPOINT_SECONDS, min_interval)
