"""Feature extraction as Ray tasks, on all nodes of a cluster and their GPUs."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from trainables.data.splits import DataSplits, Images
from trainables.errors import UserError
from trainables.features.extraction import ExtractionBackend
from trainables.features.spec import ExtractorSpec
from tuner.execution import file_server
from tuner.execution.cluster import Cluster

# Each task loads the backbone, and a GPU task also starts a process. Larger ones amortize that.
CPU_CHUNK_SIZES, GPU_CHUNK_SIZES = (8, 256), (512, 8192)
TASKS_PER_SLOT = 2  # in flight, so that no slot waits
MAX_RETRIES, POLL_SECONDS = 10, 1


def _extract_chunk(
    load_data: Callable[[], DataSplits], spec: ExtractorSpec, view: str, images: Images
) -> np.ndarray:
    ((_, features),) = ExtractionBackend().extract_chunks(spec, view, load_data(), [images])
    return features


@dataclass(frozen=True, kw_only=True)
class ClusterExtractionBackend(ExtractionBackend):
    """Runs up to `max_slot_count` tasks at a time, each on one CPU, and one GPU if `use_gpu`."""

    cluster: Cluster
    use_gpu: bool
    max_slot_count: float
    deadline: float  # on `time.monotonic`

    def _count_slots(self) -> int:
        """Count the nodes that an autoscaler may start too, so that it sees the demand."""
        state = self.cluster.get_state()
        counts = (
            sum(node.gpu if self.use_gpu else node.cpu for node in nodes)
            for nodes in (state.alive_nodes.values(), state.planned_nodes)
        )
        return max(1, int(min(max(counts), self.max_slot_count)))

    def get_chunk_size(self, image_count: int) -> int:
        smallest, largest = GPU_CHUNK_SIZES if self.use_gpu else CPU_CHUNK_SIZES
        size = math.ceil(image_count / (TASKS_PER_SLOT * self._count_slots()))
        return min(max(size, smallest), largest)

    def extract_chunks(
        self, spec: ExtractorSpec, view: str, data: DataSplits, chunks: Sequence[Images]
    ) -> Iterator[tuple[int, np.ndarray]]:
        options: dict[str, Any] = {"num_gpus": int(self.use_gpu), "max_retries": MAX_RETRIES}
        if not self.use_gpu:  # Ray leaves all GPUs visible to a task that asks for none
            options["runtime_env"] = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
        task = ray.remote(scheduling_strategy="SPREAD", **options)(_extract_chunk)
        load_data = ray.put(file_server.create_data_loader(file_server.start_file_server(), data))
        remaining, pending = enumerate(chunks), dict[Any, int]()
        try:
            while True:
                free_count = max(0, TASKS_PER_SLOT * self._count_slots() - len(pending))
                for index, chunk in islice(remaining, free_count):
                    pending[task.remote(load_data, spec, view, chunk)] = index
                if not pending:
                    return
                if time.monotonic() > self.deadline:
                    raise UserError(
                        "--time ran out during feature extraction. The extracted features are "
                        "cached, so repeat the command to continue."
                    )
                for reference in ray.wait(list(pending), timeout=POLL_SECONDS)[0]:
                    yield pending.pop(reference), ray.get(reference)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise UserError(f"feature extraction failed on the cluster: {cause}") from error
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)
