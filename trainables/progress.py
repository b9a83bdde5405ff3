"""A progress display for work on many images."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PROGRESS_BAR_INTERVAL_SECONDS = 0.2
PROGRESS_LINE_INTERVAL_SECONDS = 30


@contextmanager
def report_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the progress on stderr by a number of images.

    A terminal shows a transient bar, and any other stream gets an occasional line. Nothing is
    printed during the first interval, so a short job is silent.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    task_id = progress.add_task(description, total=total)
    has_bar = sys.stderr.isatty() and progress.console.is_interactive
    interval = PROGRESS_BAR_INTERVAL_SECONDS if has_bar else PROGRESS_LINE_INTERVAL_SECONDS
    last_report_time = time.monotonic()

    def advance_progress(image_count: int) -> None:
        nonlocal last_report_time
        progress.advance(task_id, image_count)
        if (now := time.monotonic()) - last_report_time >= interval:
            last_report_time = now
            if has_bar:
                progress.start()  # does nothing after the first call
                progress.refresh()
            else:
                print(
                    f"{description}: {progress.tasks[0].completed:,} of {total:,} images",
                    file=sys.stderr,
                )

    try:
        yield advance_progress
    finally:
        progress.live.stop()  # `Progress.stop` would print a blank line to a file
