"""The client of a remote head. It uses Ray's Jobs API for jobs, and `agent` for files."""

import base64
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from trainables.errors import UserError
from tuner.execution.cluster import stage_source_code
from tuner.execution.ray_environment import override_ray_environment
from tuner.remote import agent
from tuner.storage.remote_job import ClusterEndpoint

SSH_OPTIONS = (
    "-oBatchMode=yes",
    "-oStrictHostKeyChecking=accept-new",
    "-oLogLevel=ERROR",
    "-oConnectTimeout=10",
    "-oServerAliveInterval=5",
    "-oServerAliveCountMax=3",
    "-oControlMaster=auto",
    "-oControlPersist=30",  # The master connection exits by itself if this process is killed.
)
REQUEST_JOB_TIMEOUT_SECONDS = 300


class ClusterUnreachableError(UserError):
    """The head did not respond. The message is a clause that callers put into a sentence."""


def _create_jobs_client(url: str, headers: dict[str, str]) -> Any:
    from ray.job_submission import JobSubmissionClient

    class TimeoutClient(JobSubmissionClient):
        # Private Ray API: the client has no timeout option, and would hang on a dead connection.
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, timeout=(10, 60), **options)

    return TimeoutClient(url, headers=headers)


class HeadClient:
    """A context manager that connects to `endpoint` on first use, and again after a failure."""

    def __init__(self, endpoint: ClusterEndpoint) -> None:
        self.endpoint = endpoint
        self._cluster_info: dict[str, Any] = {}

    def __enter__(self) -> Self:
        # TMPDIR may be too long for the path of a socket.
        self._control_socket = Path(tempfile.mkdtemp(prefix="uda-", dir="/tmp"), "ssh")
        return self

    def __exit__(self, *_: object) -> None:
        if self._control_socket.exists():
            subprocess.run(self._build_ssh_command("-Oexit"), capture_output=True)
        shutil.rmtree(self._control_socket.parent, ignore_errors=True)

    def _build_ssh_command(self, *options: str) -> list[str]:
        auth = self.endpoint.ssh
        command = ["ssh", "-T", "-S", str(self._control_socket), *SSH_OPTIONS]
        if key := auth.get("ssh_private_key"):
            command += ["-i", str(Path(key).expanduser()), "-oIdentitiesOnly=yes"]
        if proxy := auth.get("ssh_proxy_command"):
            command.append(f"-oProxyCommand={proxy}")
        return [*command, "-l", auth["ssh_user"], *options, "--", self.endpoint.host]

    def _run_ssh(self, command: list[str], *options: str, stdin: bytes = b"") -> bytes:
        result = subprocess.run(
            self._build_ssh_command(*options) + command, input=stdin, capture_output=True
        )
        if result.returncode:
            message = " ".join(result.stderr.decode(errors="replace").strip().splitlines()[-2:])
            raise ClusterUnreachableError(
                message or f"the connection to {self.endpoint.host} was lost"
            )
        return result.stdout

    def _open_connection(self) -> tuple[str, dict[str, str]]:
        """Return the Jobs API's URL and extra HTTP headers, opening an SSH tunnel if necessary."""
        if self.endpoint.url:
            # Ray asks for a token before it connects, which would hide a closed port.
            url = urlsplit(self.endpoint.url)
            port = url.port or socket.getservbyname(url.scheme)
            socket.create_connection((url.hostname, port), timeout=10).close()
            return self.endpoint.url, {}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        token = self._run_ssh(["cat ~/.uda-tuner/setup/token; true"]).decode(errors="replace")[-64:]
        self._run_ssh([], "-Oforward", f"-L127.0.0.1:{port}:127.0.0.1:{self.endpoint.port}")
        headers = {"Authorization": f"Bearer {token}"} if self.endpoint.is_managed and token else {}
        return f"http://127.0.0.1:{port}", headers

    @contextmanager
    def connect_jobs_api(self) -> Iterator[Any]:
        """Yield a `JobSubmissionClient`, and raise its errors as `ClusterUnreachableError`."""
        # An HTTP proxy would receive the token, and could not reach the tunnel.
        no_proxy = ",".join(["127.0.0.1", "localhost", os.environ.get("no_proxy", "")])
        with override_ray_environment(no_proxy=no_proxy):
            try:
                url, headers = self._open_connection()
                from ray.exceptions import AuthenticationError

                try:
                    yield _create_jobs_client(url, headers)
                except AuthenticationError:
                    raise ClusterUnreachableError(
                        "authentication failed; set RAY_AUTH_TOKEN to the cluster's token"
                    ) from None
                except ConnectionError:
                    raise ClusterUnreachableError("Ray's Jobs API does not respond") from None
            except (OSError, RuntimeError, ValueError) as error:
                raise ClusterUnreachableError(" ".join(str(error).split())[:300]) from None

    def _run_request_job(self, entrypoint: str, working_directory: str) -> str:
        """Run `entrypoint` as a short Ray job, and return the response line of its output."""
        with self.connect_jobs_api() as jobs:
            job_id = jobs.submit_job(
                entrypoint=entrypoint,
                submission_id=agent.REQUEST_JOB_PREFIX + uuid.uuid4().hex,
                runtime_env={"working_dir": working_directory},
            )
            deadline = time.monotonic() + REQUEST_JOB_TIMEOUT_SECONDS
            while not (job_info := jobs.get_job_info(job_id)).status.is_terminal():
                if time.monotonic() > deadline:
                    raise ClusterUnreachableError(
                        f"Ray did not complete a request within {REQUEST_JOB_TIMEOUT_SECONDS} s: "
                        f"{job_info.message}"
                    )
                time.sleep(0.2)
            lines = jobs.get_job_logs(job_id).splitlines()
            jobs.delete_job(job_id)
        for line in lines:
            if line.startswith(agent.RESPONSE_PREFIX):
                return line.removeprefix(agent.RESPONSE_PREFIX)
        raise UserError(
            f"the cluster's `python` cannot run uda-tuner: {(lines or [job_info.message])[-1]}. "
            "It needs Python 3.14 and the packages in pyproject.toml."
        )

    def fetch_cluster_info(self, refresh: bool = False) -> dict[str, Any]:
        """Return the output of `supervisor.print_cluster_info`. It is cached unless `refresh`."""
        if refresh or not self._cluster_info:
            with stage_source_code() as source_directory:
                self._cluster_info = json.loads(
                    self._run_request_job("python -m tuner.remote.supervisor", source_directory)
                )
            self.endpoint = replace(self.endpoint, python=self._cluster_info["python"])
        return self._cluster_info

    def send_request(
        self, action: str, files: agent.Files | None = None, **arguments: object
    ) -> tuple[agent.Header, agent.Files]:
        """Call one of `agent.ACTIONS` on the head, and return the response's header and files.

        Args:
            action: The name of the function.
            files: The files to upload, by name.
            arguments: The function's other arguments, which must be JSON values.
        """
        if not self.endpoint.python:
            raise ClusterUnreachableError(
                "the job was submitted from another machine or account, so repeat its command here"
            )
        request = agent.pack_message({"action": action, **arguments}, files or {})
        source = Path(agent.__file__)
        if self.endpoint.url:  # Without SSH, each request is a Ray job.
            with tempfile.TemporaryDirectory() as directory:
                shutil.copy(source, directory)
                Path(directory, "request").write_bytes(request)
                response = base64.b64decode(
                    self._run_request_job("python agent.py request", directory)
                )
        else:
            # Hexadecimal text has no characters that a login shell would interpret.
            program = f"exec(bytes.fromhex('{source.read_bytes().hex()}'))"
            response = self._run_ssh(
                [shlex.join([self.endpoint.python, "-Ic", program])], stdin=request
            )
        try:
            header, response_files = agent.unpack_message(response)
        except zipfile.BadZipFile:
            raise ClusterUnreachableError("the head's response is corrupt") from None
        if error := header.get("error"):
            raise UserError(error)
        return header, response_files
