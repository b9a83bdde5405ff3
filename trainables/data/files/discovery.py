"""Directory traversal and file name handling."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from trainables.errors import UserError

# The last four cannot be decoded. They are listed so that they are reported rather than skipped.
EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "jp2"),
    *("ppm", "pgm", "pbm", "pnm", "heic", "heif", "jxl", "dcm"),
)
IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
MAX_SEARCH_DEPTH = 4


def is_image(name: str) -> bool:
    """Return whether the file `name` has an image extension."""
    return os.path.splitext(name)[1][1:].lower() in EXTENSIONS


def normalize_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, separators and number formatting."""
    name = unicodedata.normalize("NFKC", name).casefold()
    if number := re.fullmatch(r"0*(\d+)(\.0+)?", name):
        return number[1]
    return re.sub(r"(?<=[^\W\d])[-_\s]+(?=\w)|(?<=\w)[-_\s]+(?=[^\W\d])", "", name)


def escape_invalid_bytes(text: str) -> str:
    """Return `text` with the non-UTF-8 bytes of file names escaped, so that it can be printed."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def get_common_directory(paths: list[str]) -> str:
    """Return the common prefix of `paths`, up to and including its last slash."""
    prefix = os.path.commonprefix(paths)  # noqa: RUF071
    return prefix[: prefix.rfind("/") + 1]


def list_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, sorted by name, without hidden and system files."""
    try:
        with os.scandir(directory) as entries:
            return sorted(
                (entry for entry in entries if not entry.name.startswith(IGNORED_PREFIXES)),
                key=lambda entry: entry.name,
            )
    except OSError as error:
        raise UserError(f"cannot read {directory}: {error.strerror}.") from None


def walk_files(directory: Path | str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the relative path of every file below `directory`.

    Symbolic links are followed, except to `ancestors`, the real paths of the enclosing calls.
    """
    if (real_path := os.path.realpath(directory)) not in ancestors:
        for entry in list_entries(directory):
            if entry.is_dir():
                yield from (
                    f"{entry.name}/{name}"
                    for name in walk_files(entry.path, (*ancestors, real_path))
                )
            elif entry.is_file() or is_image(entry.name):  # decoding reports broken image links
                yield entry.name
            else:
                raise UserError(f"{entry.path} is a broken symbolic link, or not a regular file.")


def find_by_name(root: Path, name: str) -> Iterator[Path]:
    """Yield the files and directories below `root` that match `name`, in breadth-first order."""
    directories, key = [root], normalize_name(name)
    for _ in range(MAX_SEARCH_DEPTH):
        entries = [
            entry
            for directory in directories
            if os.access(directory, os.R_OK | os.X_OK)
            for entry in list_entries(directory)
            if not is_image(entry.name)
        ]
        yield from (Path(entry) for entry in entries if normalize_name(entry.name) == key)
        directories = [Path(entry) for entry in entries if entry.is_dir()]
