"""`UserError`, and helpers for its messages."""

import difflib
import reprlib
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """An error that the user can correct. It is printed as one line, without a traceback."""


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Prefix a `UserError` from the block with `context`, such as a file or an option."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{context}: {error}") from None


def format_value(value: object) -> str:
    """Return the repr of `value`, truncated for use in a message."""
    return repr(value[:60]) if isinstance(value, str) else reprlib.repr(value)


def format_list(items: Iterable[str], max_items: int = 6) -> str:
    """Join the first `max_items` items with commas, and append the count of the others."""
    items = list(items)
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix


def format_exception_line(error: Exception) -> str:
    """Return the type of `error` and the truncated first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def match_choice(
    value: object, choices: Collection[str], description: str, fallback_hint: str = ""
) -> str:
    """Return the choice that equals `value`, ignoring case and treating '-' and '_' as equal.

    Raises:
        UserError: "`value` is not `description`", followed by the closest choice, or else by
            `fallback_hint`, or else by all choices.
    """
    choices_by_key = {choice.lower().replace("_", "-"): choice for choice in choices}
    key = value.strip().lower().replace("_", "-") if isinstance(value, str) else ""
    if key in choices_by_key:
        return choices_by_key[key]
    matches = difflib.get_close_matches(key, choices_by_key, n=1)
    hint = f"Did you mean '{choices_by_key[matches[0]]}'?" if matches else fallback_hint
    hint = hint or f"Use one of: {', '.join(choices)}."
    raise UserError(f"{format_value(value)} is not {description}. {hint}")


def check_writable(directory: Path) -> None:
    """Raise `UserError` if `directory` cannot be created or written. It is not created."""
    try:
        candidates = (directory, *directory.absolute().parents)
        tempfile.TemporaryFile(dir=next(path for path in candidates if path.exists())).close()
    except OSError as error:
        raise UserError(f"cannot write to {directory}: {error.strerror}.") from None
