"""The command that resumes a study or a training job in its current directory."""

from pathlib import Path

from tuner.reporting import formatting
from tuner.storage.remote_job import split_arguments

OUT_SPELLINGS = ("--out", "--ou")  # argparse accepts unambiguous prefixes


def format_resume_command(stored_command: str, directory: Path) -> str:
    """Return `stored_command` for the running program, with `directory` as its `--out`."""
    remaining, arguments = iter(split_arguments(stored_command)), []
    for token in remaining:
        if token in OUT_SPELLINGS:
            next(remaining, None)
        elif token.partition("=")[0] not in OUT_SPELLINGS:
            arguments.append(token)
    return formatting.format_command(*arguments, "--out", directory)
