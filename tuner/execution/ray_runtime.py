"""Start a private local Ray instance that listens only on loopback and exits with the command."""

import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainables.data.tasks import get_cache_directory
from trainables.errors import UserError
from tuner.execution.ray_environment import override_ray_environment
from tuner.execution.signals import block_hangup

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Listen only on loopback. Ray reads it at import.
    "RAY_AUTH_MODE": "token",  # Other users of this machine can reach loopback too.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "SPT_NOENV": "1",  # setproctitle would overwrite the HOME that the reaper looks for.
}
OBJECT_STORE_BYTES = 2**30  # It is only reserved. Ray's default is a third of the memory.
MAX_SOCKET_PATH_BYTES = 103 if sys.platform == "darwin" else 107
LONGEST_SOCKET_SUFFIX = (
    "/uda-XXXXXXXX/session_YYYY-MM-DD_hh-mm-ss_ffffff_PPPPPPP/sockets/plasma_store"
)
MAX_TEMP_ROOT_BYTES = MAX_SOCKET_PATH_BYTES - len(LONGEST_SOCKET_SUFFIX)


def _create_temp_directory() -> str:
    # TMPDIR is ignored, because it is often too long for the paths of Ray's sockets.
    root = Path(os.environ.get("RAY_TMPDIR") or "/tmp").absolute()
    remedy = f"Set RAY_TMPDIR to a writable directory of at most {MAX_TEMP_ROOT_BYTES} bytes"
    if (length := len(os.fsencode(root))) > MAX_TEMP_ROOT_BYTES:
        raise UserError(
            f"RAY_TMPDIR={root} has {length} bytes, too many for Ray's socket paths. "
            f"{remedy}, such as a symbolic link to that one, or unset it to use /tmp."
        )
    try:
        return tempfile.mkdtemp(prefix="uda-", dir=root)
    except OSError as error:
        raise UserError(
            f"cannot write Ray's files to {root}: {error.strerror}. {remedy}."
        ) from None


def _prepare_environment(home: str) -> dict[str, str]:
    # Private Ray API: without this file in HOME, the head queries cloud metadata addresses.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    python_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return ENVIRONMENT | {
        "HOME": home,
        "PYTHONPATH": os.pathsep.join(python_path),
        "PYTHONUSERBASE": site.getuserbase(),
        # Workers load downloaded weights from this directory, whose default depends on HOME.
        "XDG_CACHE_HOME": str(get_cache_directory().parent),
    }


@contextmanager
def start_local_ray(cpus: int) -> Iterator[Path]:
    """Start Ray with `cpus` logical CPUs. Yield a temporary directory that is deleted with it."""
    temp_directory = _create_temp_directory()
    reaper = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), temp_directory]
    with (
        subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True),
        override_ray_environment(**_prepare_environment(home=temp_directory)),
    ):
        import ray

        try:
            # A closed terminal signals the whole process group, and Ray must outlive its driver.
            with block_hangup():
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    log_to_driver=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    _temp_dir=temp_directory,  # Private Ray API: this argument.
                )
            yield Path(temp_directory)
        finally:
            ray.shutdown()
