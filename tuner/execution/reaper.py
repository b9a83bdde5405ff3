"""A process that cleans up after a local Ray instance, however its driver exits.

After SIGKILL of the driver, two of Ray's agents would run for another minute, and its temporary
directory would never be deleted. The argument is that directory. Cleanup starts when the driver's
exit closes standard input.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def kill_orphaned_processes(temp_directory: str) -> None:
    """Kill the processes of the Ray instance whose HOME is `temp_directory`, and delete it."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == temp_directory:
                process.kill()
    shutil.rmtree(temp_directory, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    kill_orphaned_processes(sys.argv[1])
