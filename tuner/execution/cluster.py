"""Connect to a running Ray cluster from one of its nodes, and query its resources."""

import logging
import math
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import yaml

from trainables.errors import UserError
from trainables.plugins import loader
from tuner.execution import signals
from tuner.execution.ray_environment import override_ray_environment
from tuner.execution.resources import ClusterState, Resources

logger = logging.getLogger(__name__)

# It describes the node types where the autoscaler's config is not readable, as with KubeRay.
NODE_TYPES_VARIABLE = "UDA_TUNER_NODE_TYPES"
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # Ray allocates the GPUs to runs, so the driver must not use one.
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
    "RAY_gcs_server_port_wait_time_s": "1",  # Ray's default of 20 attempts takes ten minutes.
}
WORKER_JOIN_TIMEOUT_SECONDS = 900  # Workers may install packages this long after the head starts.


def format_connection_advice(cluster_file: object = None) -> str:
    """Return the remedy for an unreachable cluster, naming its `cluster_file` if it has one."""
    if cluster_file:
        return f"Start it with `ray up {cluster_file}`, or add --local to run on this machine."
    return (
        "Check --address or RAY_ADDRESS, start the cluster (for example with `ray up`), "
        "or add --local to run on this machine."
    )


@contextmanager
def stage_source_code() -> Iterator[str]:
    """Yield a temporary directory with the project's modules, search spaces and loaded plug-ins.

    No other file is copied, so that private files in the checkout never reach the cluster.
    """
    with tempfile.TemporaryDirectory() as directory:
        files: dict[Path, Path] = {}
        for name in loader.PROJECT_PACKAGES:
            root = Path(str(import_module(name).__file__)).parent
            for package in (init_file.parent for init_file in root.rglob("__init__.py")):
                spaces = package.glob("*.yaml") if name == "search_spaces" else []
                for path in [*package.glob("*.py"), *spaces]:
                    files[path.relative_to(root.parent)] = path
        for plugin in loader.loaded_plugins.values():
            files |= {Path(name): path for name, path in plugin.files.items()}
        for relative_path, path in files.items():
            Path(directory, relative_path).parent.mkdir(0o755, parents=True, exist_ok=True)
            shutil.copyfile(path, Path(directory, relative_path))
        yield directory


def _parse_resources(resources: dict[str, float], default_memory: float = 0) -> Resources:
    return Resources(
        resources.get("CPU", 0), resources.get("GPU", 0), resources.get("memory", default_memory)
    )


def _read_node_types(address: str) -> tuple[list[dict[str, Any]], float]:
    """Return the autoscaler's node types, and its start time or 0 if that is unknown."""
    if node_types_yaml := os.environ.get(NODE_TYPES_VARIABLE):
        return yaml.safe_load(node_types_yaml), 0
    # Private Ray API: the autoscaler's command line. No public call returns the maximum size.
    for process in psutil.process_iter(["cmdline"]):
        options = dict(argument.partition("=")[::2] for argument in process.info["cmdline"] or [])
        if options.get("--gcs-address") == address and "--autoscaling-config" in options:
            with suppress(OSError):
                config = yaml.safe_load(
                    Path(options["--autoscaling-config"]).expanduser().read_bytes()
                )
                limit = config.get("max_workers", 0)
                node_types = [
                    node_type | {"max_workers": min(node_type.get("max_workers", limit), limit)}
                    for node_type in config["available_node_types"].values()
                ]
                return node_types, process.create_time()
    return [], 0


class Cluster:
    """The Ray cluster that this process is connected to. `connect_to_cluster` creates it."""

    def __init__(self) -> None:
        import ray

        self.address = ray.get_runtime_context().gcs_address
        node_types, self._start_time = _read_node_types(self.address)
        self._planned_nodes = [
            _parse_resources(node_type["resources"], default_memory=math.inf)  # It is optional.
            for node_type in node_types
            if node_type["resources"].get("CPU")
            for _ in range(node_type["max_workers"])
        ]
        # The machines in `worker_ips` have unknown resources until they join.
        self._static_worker_count = sum(
            node_type.get("min_workers", 0)
            for node_type in node_types
            if not node_type["resources"]
        )

    def is_waiting_for_workers(self) -> bool:
        """Return whether workers that have yet to join after `ray up` may have the only GPUs."""
        state = self.get_state()
        return (
            time.time() < self._start_time + WORKER_JOIN_TIMEOUT_SECONDS
            and bool(state.pending_worker_count)
            and not state.has_gpus()
        )

    def has_gpus(self, deadline: float = math.inf) -> bool:
        """Return whether any node has a GPU, waiting for workers until the monotonic `deadline`."""
        if self.is_waiting_for_workers():
            logger.info(
                "Waiting for the workers to install packages and join, "
                "for at most %d minutes after `ray up`.",
                WORKER_JOIN_TIMEOUT_SECONDS // 60,
            )
        while self.is_waiting_for_workers() and time.monotonic() < deadline:
            time.sleep(1)
        return self.get_state().has_gpus()

    def get_state(self) -> ClusterState:
        """Return a snapshot of the cluster's nodes and free resources."""
        import ray

        from tuner.execution import file_server

        alive_nodes = {
            node["NodeID"]: _parse_resources(node["Resources"])
            for node in ray.nodes()
            if node["Alive"]
        }
        return ClusterState(
            alive_nodes,
            self._planned_nodes,
            pending_worker_count=max(0, self._static_worker_count + 1 - len(alive_nodes)),
            free_resources=_parse_resources(ray.available_resources()),
            study_count=max(1, file_server.count_file_servers()),
        )


def _resolve_reachable_address(address: str) -> str:
    """Connect to `address`, and return it with the IPv4 address that accepted the connection.

    Ray takes half a minute to report a closed port, and resolves host names differently.
    """
    host, _, port = address.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
        return (
            f"{connection.getpeername()[0]}:{port}"
            if connection.family == socket.AF_INET
            else address
        )


@contextmanager
def connect_to_cluster(
    address: str, in_job: bool = False, token: Path | None = None
) -> Iterator[Cluster]:
    """Connect this process to a Ray cluster as a driver, and yield the cluster.

    Args:
        address: The HOST:PORT of the head.
        in_job: Whether this process is a Ray job, whose workers already have the source code.
        token: The file with the cluster's authentication token, to override RAY_AUTH_TOKEN.
    """
    credentials = {"RAY_AUTH_TOKEN": token.read_text()} if token else {}
    with override_ray_environment(**ENVIRONMENT, **credentials):
        import ray

        try:
            with stage_source_code() as source_directory:
                ray.init(
                    _resolve_reachable_address(address),
                    runtime_env=None if in_job else {"working_dir": source_directory},
                    log_to_driver=False,
                )
        except Exception as error:  # The port may be closed, or the version or token may differ.
            message = " ".join(str(error).split())[:400].rstrip(".")
            raise UserError(
                f"cannot connect to the cluster at {address}: {message}. "
                f"{format_connection_advice()}"
            ) from None
        try:
            # `ray.init` has replaced the caller's signal handlers.
            with signals.handle_signals(signals.raise_stop_requested):
                yield Cluster()
        finally:
            ray.shutdown()
