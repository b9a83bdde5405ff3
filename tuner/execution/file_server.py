"""A Ray actor that gives runs on other nodes access to the files of the driver's node."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trainables.data.splits import DataSplits
from trainables.data.tasks import get_cache_directory
from tuner.execution import artifacts
from tuner.storage.file_store import FileStore

# Studies of released versions on the same cluster count and are counted by this prefix.
ACTOR_NAME_PREFIX = "uda-tuner-courier-"


class FileServer:
    """The actor, which runs `FileStore` methods on the driver's node."""

    def call(self, function: Callable, *arguments: object) -> object:
        """Return `function(*arguments)`."""
        return function(*arguments)


def start_file_server() -> Any:
    """Start a `FileServer` on this node and return its handle. It exits with the driver."""
    node_id = ray.get_runtime_context().get_node_id()
    options: dict[str, Any] = {
        "name": ACTOR_NAME_PREFIX + uuid.uuid4().hex,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
        "num_cpus": 0,
        "max_concurrency": 4,
        "max_restarts": -1,
        "max_task_retries": -1,
    }
    return ray.remote(FileServer).options(**options).remote()


def count_file_servers() -> int:
    """Return the number of file servers, which is the number of studies running on the cluster."""
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return sum(actor["name"].startswith(ACTOR_NAME_PREFIX) for actor in actors)


@dataclass(frozen=True)
class RemoteFileStore:
    """A proxy that accesses `file_store` on the driver's node through the actor `server`."""

    server: Any
    file_store: FileStore

    def read(self, name: str, start: int = 0, size: int | None = None) -> Any:
        """Return up to `size` bytes from offset `start` of the file `name`, as `FileStore` does."""
        return ray.get(self.server.call.remote(self.file_store.read, name, start, size))

    def write(self, name: str, content: bytes) -> None:
        """Replace the file `name` with `content`."""
        ray.get(self.server.call.remote(self.file_store.write, name, content))


def create_data_loader(server: Any, data: DataSplits) -> Callable[[], DataSplits]:
    """Return a function that workers call to get `data`, with its artifacts from `server`."""
    driver_cache = RemoteFileStore(server, FileStore(str(get_cache_directory())))
    sizes = {
        name: (get_cache_directory() / name).stat().st_size
        for name in artifacts.get_artifact_names(data)
    }

    def load_data() -> DataSplits:
        for name, size in sizes.items():
            read_chunk = partial(driver_cache.read, name, size=artifacts.CHUNK_BYTES)
            artifacts.cache_artifact(artifacts.Artifact(name, size, read_chunk))
        return data

    return load_data
