"""Logging: status messages go to standard output, and all records to a job's `logs` directory."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

LOG_DIRECTORY = "logs"
logger = logging.getLogger("tuner")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Not a StreamHandler, because the progress display replaces sys.stdout while it is shown.
        print(record.getMessage(), flush=True)


class _JobFileHandler(logging.Handler):
    """Appends records to the driver's log, and those with a `trial` attribute to that trial's."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        # Names include the start time, so logs fetched from a cluster never replace local ones.
        self.directory, self.start_time = directory, time.strftime("%Y%m%d-%H%M%S")
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    def emit(self, record: Any) -> None:
        name = f"trial-{record.trial}" if hasattr(record, "trial") else "driver"
        path = self.directory / f"{name}-{self.start_time}.log"
        try:
            self.directory.mkdir(exist_ok=True)
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(self.format(record), file=file)
        except OSError:
            pass  # the run store reports a full disk


def configure_console_logging() -> None:
    """Print this package's records of level INFO and above, and no other library's records."""
    logger.setLevel(logging.DEBUG)
    logger.handlers = [_ConsoleHandler(logging.INFO)]
    logging.basicConfig(handlers=[logging.NullHandler()])


@contextmanager
def log_to_directory(output_directory: Path) -> Iterator[None]:
    """Write all records, and any exception of the block, under `output_directory`/logs."""
    with closing(_JobFileHandler(output_directory / LOG_DIRECTORY)) as handler:
        logging.root.addHandler(handler)
        try:
            yield
        except Exception:
            logger.debug("The job failed.", exc_info=True)
            raise
        finally:
            logging.root.removeHandler(handler)
