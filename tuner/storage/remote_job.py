"""cluster.json, which marks a directory as the local copy of a job that is on a cluster."""

import json
import shlex
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from trainables.serialization import check_format, from_stored, to_stored, translate_parse_errors
from tuner import filesystem

FORMAT = 1
RECORD_FILE = "cluster.json"
RECORD_KEYS = {
    "id": "id",
    "route": "endpoint",
    "node": "node",
    "command": "command",
    "terms": "request_digest",
}
ENDPOINT_KEYS = {
    "name": "name",
    "url": "url",
    "host": "host",
    "port": "port",
    "ssh": "ssh",
    "ours": "is_managed",
    "python": "python",
}


def split_arguments(command: str) -> list[str]:
    """Return the arguments of a stored command, without `uda-tuner` or `python run.py`."""
    tokens = shlex.split(command)
    return tokens[2:] if len(tokens) > 1 and tokens[1].endswith(".py") else tokens[1:]


@dataclass(frozen=True)
class ClusterEndpoint:
    """The address of a head node's Ray Jobs API: a URL, or a port behind an SSH tunnel."""

    name: str  # shown in messages
    url: str = ""
    host: str = ""
    port: int = 0
    ssh: dict[str, str] = field(default_factory=dict)  # the `auth` section of a cluster file
    is_managed: bool = False  # started by `node.py`, so it has its own authentication token
    python: str = ""  # the interpreter on the head node, once it is known


def _get_endpoint_path(job_id: str) -> Path:
    # Outside the study, because a study from someone else must not select a host or a program.
    return Path("~/.uda-tuner/routes", f"{uuid.UUID(job_id).hex}.json").expanduser()


@dataclass(frozen=True)
class RemoteJobRecord:
    """Identifies the cluster job that owns a study or model directory."""

    id: str
    endpoint: ClusterEndpoint  # has only a name, unless this user submitted from this machine
    node: str  # the head node's hostname
    command: str
    request_digest: str  # independent of how the command's options were spelled

    def save(self, directory: Path) -> None:
        """Write cluster.json to `directory`, and the endpoint to the user's state directory."""
        endpoint_path = _get_endpoint_path(self.id)
        endpoint_path.parent.mkdir(0o700, parents=True, exist_ok=True)
        filesystem.write_atomically(
            endpoint_path, json.dumps(to_stored(self.endpoint, ENDPOINT_KEYS))
        )
        stored = {"format": FORMAT, **to_stored(self, RECORD_KEYS), "route": self.endpoint.name}
        filesystem.write_atomically(directory / RECORD_FILE, json.dumps(stored, indent=2))

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return the record in `directory`, or None if it has no cluster.json."""
        path = directory / RECORD_FILE
        try:
            with translate_parse_errors(path, "If no cluster is running this job, delete it."):
                stored = json.loads(path.read_bytes())
                check_format(stored.pop("format"), FORMAT)
                endpoint_path = _get_endpoint_path(stored["id"])
                endpoint = (
                    json.loads(endpoint_path.read_bytes())
                    if endpoint_path.exists()
                    else {"name": stored["route"]}
                )
                stored["route"] = ClusterEndpoint(**from_stored(endpoint, ENDPOINT_KEYS))
                return cls(**from_stored(stored, RECORD_KEYS))
        except FileNotFoundError, NotADirectoryError:
            return None
