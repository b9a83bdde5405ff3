"""Select where a command runs: locally, on this machine's own cluster, or on a remote cluster."""

import os
import re
import socket
from pathlib import Path
from typing import Any

import psutil
import yaml

from trainables.errors import UserError, add_error_context, format_value
from tuner.execution.cluster import format_connection_advice
from tuner.execution.ray_environment import override_ray_environment
from tuner.remote import node
from tuner.storage.remote_job import ClusterEndpoint

CLUSTER_FILE, PROJECT_ROOT = "cluster.yaml", Path(__file__).parents[2]
HEAD_PLACEHOLDER, USER_PLACEHOLDER = "HEAD_ADDRESS", "USER_NAME"  # The template has these values.
MAX_CLUSTER_FILE_BYTES = 10**6
DEFAULT_DASHBOARD_PORT = 8265


def select_target(
    *, local: bool = False, cluster: Path | None = None, address: str | None = None
) -> ClusterEndpoint | str | None:
    """Select where a command runs, without contacting any node of a cluster.

    Args:
        local: The value of --local.
        cluster: The value of --cluster, which is a file for `ray up`.
        address: The value of --address, which overrides RAY_ADDRESS.

    Returns:
        The endpoint of a head to submit a job to, the HOST:PORT of a cluster to connect to as a
        driver, or None to run locally.
    """
    if local:
        return None
    if cluster:
        return _resolve_cluster_file(cluster, _read_cluster_file(cluster))
    if ray_address := address or os.environ.get("RAY_ADDRESS"):
        with add_error_context("--address" if address else "RAY_ADDRESS"):
            return _resolve_address(ray_address.strip())
    for path in (Path(CLUSTER_FILE), PROJECT_ROOT / CLUSTER_FILE):
        config = _read_cluster_file(path) if path.is_file() else {}
        # Other tools use the same file name.
        if config.keys() & {"provider", "auth", "cluster_name"} and not _is_template(config):
            return _resolve_cluster_file(path, config)
    return node.get_head_address()


def _is_template(config: dict[str, Any]) -> bool:
    match config:
        case {"provider": {"head_ip": head, **provider}, "auth": {"ssh_user": user}}:
            return (
                head == HEAD_PLACEHOLDER
                and user == USER_PLACEHOLDER
                and not provider.get("worker_ips")
            )
    return False


def _resolve_address(address: str) -> ClusterEndpoint | str | None:
    if address in ("local", "auto"):  # Ray defines these two values.
        return None if address == "local" else _find_running_cluster()
    match = re.fullmatch(r"(https?://)?(?:[\w.-]+|\[[\w:]+\])(?::(\d+))?(/\S*)?", address)
    scheme, port, path = match.groups() if match else (None, None, None)
    if int(port or 0) > 65535 or not (scheme or (port and not path)):
        raise UserError(
            f"{format_value(address)} is not HOST:PORT, auto, or the http:// address of a Jobs "
            "API. Add --local to run on this machine."
        )
    return ClusterEndpoint(address, url=address.rstrip("/")) if scheme else address


def _find_running_cluster() -> str:
    """Resolve "auto". Ray itself would fall back to any cluster in the process table."""
    temp_directory = Path(os.environ.get("RAY_TMPDIR", "/tmp"))
    if not (address := node.get_cluster_address() or node.read_recorded_address(temp_directory)):
        raise UserError(
            f"auto: no Ray cluster was started on this machine. {format_connection_advice()}"
        )
    return address


def _read_cluster_file(path: Path) -> dict[str, Any]:
    with add_error_context(path):
        if not path.is_file() or path.stat().st_size > MAX_CLUSTER_FILE_BYTES:
            raise UserError("is not a cluster file." if path.exists() else "does not exist.")
        try:
            with path.open("rb") as file:
                config = next(yaml.safe_load_all(file), None)
        except yaml.YAMLError as error:
            message = " ".join(str(error).split())
            raise UserError(f"is not valid YAML: {message}. Correct it, or add --local.") from None
    return config if isinstance(config, dict) else {}


def _resolve_cluster_file(path: Path, config: dict[str, Any]) -> ClusterEndpoint | str:
    with add_error_context(path):
        provider, auth = config.get("provider"), config.get("auth")
        if not isinstance(provider, dict) or not isinstance(auth, dict):
            raise UserError(
                "has no 'provider' or no 'auth' section, so it is not a file for `ray up`. "
                "Use --address for other clusters; each file in cluster/ starts with instructions."
            )
        if provider.get("type") == "local":
            host = provider.get("external_head_ip") or provider.get("head_ip")
        else:
            host, auth = _find_cloud_head(path)
        _validate_field(
            "head_ip",
            host,
            r"\w[\w.-]*|[\w:]*:\w*:[\w:]*",
            hint=" Set an SSH port in ~/.ssh/config.",
        )
        _validate_field("ssh_user", auth.get("ssh_user"), r"\w[\w.@\\-]*")
    if (address := node.get_head_address()) and _is_local_host(provider.get("head_ip") or host):
        return address
    start_commands = str(config.get("head_start_ray_commands"))
    ports = re.findall(r"--dashboard-port[= ](\d+)", start_commands)
    return ClusterEndpoint(
        str(path),
        host=str(host),
        port=int(ports[-1]) if ports else DEFAULT_DASHBOARD_PORT,
        ssh={name: str(value) for name, value in auth.items()},
        is_managed="uda-tuner/setup" in start_commands,
    )


def _validate_field(name: str, value: object, pattern: str, hint: str = "") -> None:
    if value in (None, HEAD_PLACEHOLDER, USER_PLACEHOLDER):
        raise UserError(f"fill in {name}, or add --local to run on this machine.")
    if not re.fullmatch(pattern, str(value)):
        raise UserError(f"{name} must be a plain name, but is {format_value(value)}.{hint}")


def _is_local_host(host: object) -> bool:
    addresses = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    try:
        address = socket.gethostbyname(str(host))
    except OSError:
        return False
    return address in addresses or address.startswith("127.")


def _find_cloud_head(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the head's address from the cloud provider, and `auth` with the key that Ray made."""
    try:
        with override_ray_environment():
            from ray.autoscaler import sdk

            host = sdk.get_head_node_ip(str(path))
            return host, sdk.bootstrap_config(_read_cluster_file(path))["auth"]
    except Exception as error:  # Ray and each provider's library have their own exception types.
        raise UserError(
            f"cannot find the head node: {str(error).rstrip('.')}. {format_connection_advice(path)}"
        ) from None
