"""The progress display: lines that redraw on a terminal, or one plain line per run in a pipe."""

import sys
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tuner.reporting.formatting import format_duration
from tuner.reporting.summaries import describe_run
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import Run

REDRAW_SECONDS = 0.5
HEARTBEAT_SECONDS = 60  # the longest time without a line in a pipe
MAX_SHOWN_RUNS = 6


class Progress:
    """Shows the runs of `queue` and, on a terminal, the lines that `get_summary` returns."""

    def __init__(self, queue: RunQueue, get_summary: Callable[[], list[str]]) -> None:
        self.queue, self.get_summary = queue, get_summary
        self.start_time = self.last_output_time = time.monotonic()
        self.printed_run_count = 0
        console = Console(force_terminal=sys.stdout.isatty())
        can_redraw = console.is_terminal and not console.is_dumb_terminal
        self.live = (
            Live(console=console, auto_refresh=False, transient=True) if can_redraw else None
        )

    def __enter__(self) -> Self:
        if self.live:
            self.live.start()
            self._redraw(self.live)
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()
        else:
            self.update()

    def update(self) -> None:
        idle_seconds = time.monotonic() - self.last_output_time
        if self.live:
            if idle_seconds > REDRAW_SECONDS:
                self._redraw(self.live)
            return
        runs = self.queue.ended_runs[self.printed_run_count :]
        self.printed_run_count += len(runs)
        for run in runs or (
            self._get_running_runs()[:1] if idle_seconds > HEARTBEAT_SECONDS else []
        ):
            print(f"{self._format_run(run)}  ({self._format_times()})", flush=True)
            self.last_output_time = time.monotonic()

    def _format_run(self, run: Run) -> str:
        return describe_run(run, self.queue.planner.score_column, self.queue.planner.get_label(run))

    def _get_running_runs(self) -> list[Run]:
        return [self.queue.runs[trial] for trial in sorted(self.queue.running_trials)]

    def _format_times(self) -> str:
        elapsed = f"{format_duration(time.monotonic() - self.start_time)} elapsed"
        remaining = self.queue.estimate_remaining_seconds()
        return (
            elapsed if remaining is None else f"{elapsed}, about {format_duration(remaining)} left"
        )

    def _redraw(self, live: Live) -> None:
        runs = self._get_running_runs()
        lines = ["", self._format_times()]
        lines += [f"  {self._format_run(run)}" for run in runs[:MAX_SHOWN_RUNS]]
        if len(runs) > MAX_SHOWN_RUNS:
            lines.append(f"  and {len(runs) - MAX_SHOWN_RUNS} more")
        text = "\n".join([*lines, "", *self.get_summary()])
        live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
        self.last_output_time = time.monotonic()
