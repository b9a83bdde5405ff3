"""Resolving jobs from command lines, and comparing their output directories."""

from pathlib import Path

from tuner import cli, filesystem
from tuner.commands.training import resolve_job
from tuner.logs import LOG_DIRECTORY


def resolve_arguments(*arguments):
    """Return the job that a command line describes, without reading images or training."""
    return resolve_job(cli.parse_arguments(list(map(str, arguments))))


def read_tree(directory):
    """Return the content of each file under `directory`, except its lock file and its logs."""
    return {
        path: path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and path.name != filesystem.LOCK_FILE
        if path.parent.name != LOG_DIRECTORY
    }


def read_log(directory, name):
    """Return the only log in `directory` of `name`, which is "driver" or "trial-N"."""
    (path,) = Path(directory, LOG_DIRECTORY).glob(f"{name}-*.log")
    return path.read_text()
