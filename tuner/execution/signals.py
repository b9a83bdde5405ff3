"""Signal handling: Ctrl-C, SIGTERM, SIGHUP and the `stop` command all cause the same shutdown."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn


class StopRequested(BaseException):
    """A signal asked the command to stop. `exit_code` is the shell's code for that signal."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


def raise_stop_requested(signal_number: int) -> NoReturn:
    """Raise `StopRequested` for `signal_number`. It is a handler for `handle_signals`."""
    raise StopRequested(signal_number)


def redirect_to_null(descriptor: int) -> None:
    """Discard all further writes to the file `descriptor`."""
    with Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), descriptor)


@contextmanager
def handle_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the signal's number on SIGINT, SIGTERM or SIGHUP within the context."""
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, SIGHUP must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal_numbers.append(signal.SIGHUP)
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def handle_signal(signal_number: int, _: object) -> None:
        for descriptor in terminals:
            if not os.isatty(descriptor):  # The terminal was closed, so writes would raise EIO.
                redirect_to_null(descriptor)
        handler(signal_number)

    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def block_hangup() -> Iterator[None]:
    """Block SIGHUP in this thread. Child processes started meanwhile keep it blocked."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def watch_stop_file(path: Path) -> Iterator[None]:
    """Send this process SIGTERM once `path` exists. Unlike a signal, a file crosses machines."""
    finished = threading.Event()

    def poll_stop_file() -> None:
        while not finished.wait(0.3):
            if path.exists():
                return os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=poll_stop_file, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
