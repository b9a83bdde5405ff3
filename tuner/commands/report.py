"""`report`: rebuild a study's tables, figures, report.html and optuna.db from its database."""

import shlex
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from trainables.errors import check_writable
from tuner import filesystem
from tuner.jobs.outputs import write_report
from tuner.storage.run_store import RunStore, check_store
from tuner.storage.study_spec import (
    FIGURES_DIRECTORY,
    OPTUNA_DATABASE,
    REPORT_FILE,
    STUDY_DATABASE,
    StudySpec,
)


def run_command(args: Namespace) -> None:
    directory: Path = args.study
    spec = StudySpec.load(directory)
    check_writable(directory)
    check_store(directory / STUDY_DATABASE)
    from tuner.analysis.table_export import write_tables

    # A running job holds the lock, and refreshes the tables itself.
    with (
        suppress(filesystem.DirectoryLockedError),
        filesystem.lock_directory(directory),
        RunStore(directory / STUDY_DATABASE) as store,
    ):
        write_tables(directory, spec, store, with_sensitivity=True)
    write_report(directory)
    figures, database_url = (
        directory / FIGURES_DIRECTORY,
        f"sqlite:///{directory / OPTUNA_DATABASE}",
    )
    print(f"Open {directory / REPORT_FILE}. Its figures are in {figures}, as PDF and PNG.")
    print(f"To browse the trials: optuna-dashboard {shlex.quote(database_url)}")
