"""The script that `ray up` runs on each node to install packages and to start or stop Ray.

It manages only the Ray processes that it started. It is copied to each node alone and may run on
Python 3.9, so it imports only the standard library.

    node.py install head|worker [PACKAGE ...]
    node.py ray start ARGUMENTS
    node.py stop
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import resource
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

STATE_DIRECTORY = Path("~/.uda-tuner").expanduser()
PYTHON, SETUP_DIRECTORY = STATE_DIRECTORY / "venv/bin/python", STATE_DIRECTORY / "setup"
# Ray copies these two files from the head to the workers.
MANIFEST_FILE, TOKEN_FILE = SETUP_DIRECTORY / "matched.json", SETUP_DIRECTORY / "token"
HEAD_VENV_MARKER = STATE_DIRECTORY / "venv/made-by-a-head"
# Other users' scripts would discover and join a cluster in Ray's default temporary directory.
TEMP_DIRECTORY = Path(f"/tmp/uda-tuner-{os.getuid()}")
HEAD_DIGEST_FILE = TEMP_DIRECTORY / "head"
MARKER_VARIABLE = "UDA_TUNER_NODE"  # Every process of this cluster inherits it.
PYTHON_VERSION = "3.14"  # It must match .python-version.
OPEN_FILE_LIMIT = 65536  # Ray recommends at least 65,535, and `ray start` does not raise it.
KILL_TIMEOUT_SECONDS = 10
TORCH_PACKAGES = ("torch", "torchvision")
# Each build of torch has its own versions of these packages.
TORCH_BUILD_PACKAGES = re.compile(r"torch|torchvision|(pytorch-)?triton.*|(nvidia|cuda)[-_].*")

# `ray down` runs `ray stop` on the head, which would kill every Ray process of the account.
# The text is compared with what is already in ~/.bashrc, so a change would install a second copy.
BASHRC_HOOK = """
# uda-tuner: makes `ray down` end its own cluster only. Other shells are not affected.
case ${BASH_EXECUTION_STRING-} in *'PYTHONWARNINGS=ignore && (ray stop)')
    grep -qs uda-tuner/setup ~/ray_bootstrap_config.yaml &&
        ray() { python3 ~/.uda-tuner/setup/node.py stop; } ;;
esac
"""


def _run_python(*arguments: object) -> str:
    command = [str(PYTHON), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _create_venv() -> None:
    print_version = "import sys; print('%d.%d' % sys.version_info[:2])"
    if PYTHON.exists() and _run_python("-c", print_version) == PYTHON_VERSION:
        return
    if not (interpreter := shutil.which(f"python{PYTHON_VERSION}")):
        sys.exit(f"error: python{PYTHON_VERSION} is not on this machine's PATH.")
    if subprocess.run([interpreter, "-m", "venv", "--clear", str(PYTHON.parents[1])]).returncode:
        PYTHON.unlink(missing_ok=True)
        sys.exit(f"error: {interpreter} cannot create a virtual environment.")


def _parse_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _list_packages() -> list[str]:
    return _run_python("-m", "pip", "list", "--format=freeze", "--exclude=uda-tuner").split()


def _find_custom_builds(packages: list[str]) -> dict[str, str]:
    """Return the pins of torch builds that a user installed. PyPI allows no `+` in a version."""
    pins = {_parse_name(pin): pin for pin in packages if "+" in pin}
    return {name: pins[name] for name in TORCH_PACKAGES if name in pins}


def _read_requirements(custom_builds: dict[str, str]) -> list[str]:
    """Return the project's dependencies, with `custom_builds` pinned so that pip keeps them."""
    program = (
        "import sys, tomllib; project = tomllib.load(open(sys.argv[1], 'rb'))['project']"
        "; print(*project['dependencies'], sep='\\n')"
    )
    lines = _run_python("-c", program, SETUP_DIRECTORY / "pyproject.toml").splitlines()
    return [custom_builds.get(_parse_name(line), line) for line in lines]


def _run_pip_install(*arguments: str) -> None:
    subprocess.run([str(PYTHON), "-m", "pip", "install", "-q", *arguments], check=True)


def _install_worker_packages() -> None:
    """Install the head's versions, except for torch if either machine has a custom build."""
    head_pins = json.loads(MANIFEST_FILE.read_text())["packages"]
    custom_builds = _find_custom_builds(_list_packages())
    if not (custom_builds or _find_custom_builds(head_pins)):
        return _run_pip_install("--no-deps", *head_pins)
    shared_pins = [pin for pin in head_pins if not TORCH_BUILD_PACKAGES.fullmatch(_parse_name(pin))]
    _run_pip_install("--no-deps", *shared_pins)
    requirements = _read_requirements(custom_builds)
    _run_pip_install(*(line for line in requirements if _parse_name(line) in TORCH_PACKAGES))


def install_packages(role: str, *extra_packages: str) -> None:
    """Create this node's virtual environment and install the dependencies into it.

    Args:
        role: "head" resolves the ranges in pyproject.toml. "worker" installs the head's versions.
        extra_packages: Further requirements for the head, such as boto3.
    """
    with (SETUP_DIRECTORY / "lock").open("w") as lock_file:
        fcntl.lockf(lock_file, fcntl.LOCK_EX)  # Nodes may share a home directory.
        if role == "head":
            _read_gpu_assignments()  # Report an invalid cluster file before the slow installation.
            _create_venv()
            HEAD_VENV_MARKER.touch()
            _install_bashrc_hook()
            _run_pip_install(
                *_read_requirements(_find_custom_builds(_list_packages())), *extra_packages
            )
        else:
            if not HEAD_VENV_MARKER.exists():  # In a shared home directory, the head owns the venv.
                _create_venv()
            _install_worker_packages()


def _install_bashrc_hook() -> None:
    with Path("~/.bashrc").expanduser().open("a+b") as bashrc:
        bashrc.seek(0)
        if BASHRC_HOOK.encode() not in bashrc.read():
            bashrc.write(BASHRC_HOOK.encode())


def _read_cluster_config() -> dict[str, Any]:
    # Private Ray API: `ray up` writes the resolved cluster file to this path on the head, as JSON.
    return json.loads(Path("~/ray_bootstrap_config.yaml").expanduser().read_text())


def _read_gpu_assignments() -> dict[str, list[int] | None]:
    """Return each node's GPU indices (None for all), keyed by "head" or a worker's IP address."""
    provider = _read_cluster_config()["provider"]
    gpus, workers = provider.get("gpus") or {}, provider.get("worker_ips", [])
    if not isinstance(gpus, dict):
        sys.exit("error: gpus must map each machine to its GPU indices, as in {10.0.0.3: [0, 1]}.")
    for machine, indices in gpus.items():
        if machine not in [provider.get("head_ip"), *workers]:
            sys.exit(f"error: gpus: {machine} must be spelled exactly as in head_ip or worker_ips.")
        if not isinstance(indices, list) or not all(type(index) is int for index in indices):
            sys.exit(f"error: gpus: {machine} needs a list of GPU indices, such as [0, 1].")
    if not gpus:
        return {}
    gpus_by_address = {socket.gethostbyname(worker): gpus.get(worker) for worker in workers}
    return gpus_by_address | {"head": gpus.get(provider["head_ip"])}


def _write_token_and_manifest() -> None:
    if not TOKEN_FILE.exists():
        TOKEN_FILE.touch(0o600)
        TOKEN_FILE.write_text(secrets.token_hex(32))
    MANIFEST_FILE.write_text(
        json.dumps({"packages": _list_packages(), "gpus": _read_gpu_assignments()})
    )


def find_own_processes(substring: str = "") -> list[int]:
    """Return the ids of this cluster's local processes whose command line contains `substring`."""
    pids, marker = [], f"{MARKER_VARIABLE}={os.getuid()}".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_marked = marker in (process / "environ").read_bytes().split(b"\0")
            if is_marked and substring.encode() in (process / "cmdline").read_bytes():
                pids.append(int(process.name))
    return pids


def read_recorded_address(temp_directory: Path) -> str | None:
    """Return the address of the last `ray start` whose RAY_TMPDIR was `temp_directory`, if any."""
    path = temp_directory / "ray/ray_current_cluster"  # Private Ray API: the name of this file.
    return path.read_text().strip() if os.access(path, os.R_OK) else None


def get_cluster_address() -> str | None:
    """Return the address of the `ray up` cluster, if this machine is one of its running nodes."""
    address = read_recorded_address(TEMP_DIRECTORY)
    return address if address and find_own_processes("raylet") else None


def get_head_address() -> str | None:
    """Return the address of the `ray up` cluster, if this machine is its running head."""
    return get_cluster_address() if os.access(HEAD_DIGEST_FILE, os.R_OK) else None


def _kill_processes(substring: str, signal_number: int) -> None:
    for pid in find_own_processes(substring):
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while find_own_processes(substring) and time.monotonic() < deadline:
        time.sleep(0.1)


def _stop_local_node() -> None:
    _kill_processes("-m\0tuner.remote.", signal.SIGTERM)  # Jobs first close as after Ctrl-C.
    _kill_processes("", signal.SIGKILL)
    # This also deletes the autoscaler's record of running workers.
    shutil.rmtree(TEMP_DIRECTORY, ignore_errors=True)


def stop_node() -> None:
    """Stop Ray on this node. A head also stops its workers, which Ray would leave to time out."""
    was_head = HEAD_DIGEST_FILE.exists()
    _stop_local_node()
    if was_head:
        config = _read_cluster_config()
        ssh = [
            *("ssh", "-n", "-l", config["auth"]["ssh_user"], "-i", "~/ray_bootstrap_key.pem"),
            *("-oBatchMode=yes", "-oConnectTimeout=10", "-oLogLevel=ERROR"),
            *("-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"),  # Ray does the same.
        ]
        workers = config["provider"].get("worker_ips", [])
        command = "python3 ~/.uda-tuner/setup/node.py stop"
        for process in [subprocess.Popen([*ssh, worker, command]) for worker in workers]:
            process.wait()


def _compute_head_digest(arguments: list[str]) -> str:
    """Hash every input whose change requires a restart of the head."""
    config = _read_cluster_config()
    config["provider"].pop("_config_cache_path", None)
    inputs = [arguments, config, TOKEN_FILE.read_text(), MANIFEST_FILE.read_text()]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _configure_autoscaler() -> str:
    """Write the autoscaler's config file, and return the `ray start` option that selects it."""
    config = _read_cluster_config()
    config["file_mounts"].pop("~/.ray/auth_token", None)  # rsync_exclude kept it off the head.
    if config["provider"]["type"] == "local":
        # Autoscaler v2 never starts the last listed worker, and never restarts a lost one.
        os.environ["RAY_enable_autoscaler_v2"] = "0"  # noqa: SIM112
    (path := TEMP_DIRECTORY / "autoscaling.json").write_text(json.dumps(config))
    return f"--autoscaling-config={path}"


def start_node(arguments: list[str]) -> None:
    """Restart Ray with `ray start ARGUMENTS`. A healthy head with the same inputs keeps running."""
    if is_head := "--head" in arguments:
        _write_token_and_manifest()
        services = ("gcs_server", "raylet/raylet", "dashboard/dashboard.py", "/monitor.py")
        if (
            HEAD_DIGEST_FILE.exists()
            and HEAD_DIGEST_FILE.read_text() == _compute_head_digest(arguments)
            and all(map(find_own_processes, services))
        ):
            print("The cluster is already running with this configuration. Its jobs continue.")
            return
    _stop_local_node()
    TEMP_DIRECTORY.mkdir(0o700)  # This must fail if another account has created the directory.
    overrides = [_configure_autoscaler()] if is_head else []
    environment = os.environ | {
        MARKER_VARIABLE: str(os.getuid()),
        "SPT_NOENV": "1",  # setproctitle would overwrite the marker in /proc/PID/environ.
        "PATH": f"{PYTHON.parent}:{os.environ['PATH']}",
        "RAY_AUTH_TOKEN": "",  # An inherited value would override RAY_AUTH_TOKEN_PATH.
        "RAY_AUTH_TOKEN_PATH": str(TOKEN_FILE),
        "RAY_TMPDIR": str(TEMP_DIRECTORY),
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # This is the order of nvidia-smi.
    }
    # Port 0 selects a free port, because another Ray instance may be using the defaults.
    options = ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    gpus = json.loads(MANIFEST_FILE.read_text())["gpus"]
    node_key = "head" if is_head else os.environ["SSH_CONNECTION"].split()[2]
    if gpus and node_key not in gpus:
        sys.exit(f"error: the GPUs of {node_key} are unknown. List that address in worker_ips.")
    if (gpu_indices := gpus.get(node_key)) is not None:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpu_indices))
        options.append(f"--num-gpus={len(gpu_indices)}")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(OPEN_FILE_LIMIT, hard_limit))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    command = [str(PYTHON), "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    subprocess.run(
        command + options + arguments + overrides, env=environment, check=True, cwd=STATE_DIRECTORY
    )
    if is_head:
        # The Ray Client server is an unused open port, and `ray start` has no option to disable it.
        _kill_processes("ray.util.client.server", signal.SIGKILL)
        HEAD_DIGEST_FILE.write_text(_compute_head_digest(arguments))


if __name__ == "__main__":
    try:
        if sys.argv[1] == "install":
            install_packages(*sys.argv[2:])
        elif sys.argv[1] == "stop":
            stop_node()
        else:
            start_node(sys.argv[3:])
    except subprocess.CalledProcessError as error:  # The subprocess has printed its own error.
        sys.exit(error.returncode)
