"""Resolution of a list file's image paths, which may be relative or come from another machine."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Literal

from trainables.data.files.discovery import find_by_name, get_common_directory, normalize_name
from trainables.errors import UserError, format_list, format_value

SAMPLE_SIZE = 50
MAX_PATH_LENGTH = 4096  # Linux's PATH_MAX
# Most datasets have directories with these names, so they do not identify a dataset.
GENERIC_NAMES = {"images", "imgs", "img", "data", "train", "val", "valid", "validation", "test"}


class NoImagesFoundError(UserError):
    """None of the images in a list file exists."""


def resolve_image_paths(
    raw_paths: Sequence[str], list_file: Path, data_directory: Path | None
) -> list[str]:
    """Return the local path of each of `raw_paths`, which were read from `list_file`.

    The images are searched for near `list_file` and under `data_directory`.
    """
    if len(longest_path := max(raw_paths, key=len)) > MAX_PATH_LENGTH:
        raise UserError(
            f"the path {format_value(longest_path)} has {len(longest_path):,} characters. "
            "Put one path in each row."
        )
    paths = [os.path.expanduser(path.replace("\\", "/")) for path in raw_paths]
    rebased: dict[str, str] = {}
    for is_absolute in (True, False):
        if group := [path for path in paths if path.startswith("/") == is_absolute]:
            rebased |= zip(
                group, _rebase_paths(group, list_file.parent, data_directory), strict=True
            )
    resolved = {path: _find_file(local_path) for path, local_path in rebased.items()}
    if not any(resolved.values()):
        raise NoImagesFoundError(
            f"none of its {len(rebased):,} images, such as {raw_paths[0][:200]}, was found as "
            f"written or near the list{f' or under {data_directory}' if data_directory else ''}. "
            "Include each file's extension, and set --data to the root directory of the paths."
        )
    if missing_paths := [rebased[path] for path in rebased if not resolved[path]]:
        raise UserError(
            f"{len(missing_paths):,} of its images are missing: {format_list(missing_paths, 20)}."
        )
    return [resolved[path] for path in paths]


def _find_file(path: str) -> str:
    """Return `path` in the Unicode form that exists, or "". macOS uses NFD, and Linux NFC."""
    forms: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
    variants = chain([path], (unicodedata.normalize(form, path) for form in forms))
    return next(filter(os.path.isfile, variants), "")


def _rebase_paths(paths: list[str], list_directory: Path, data_directory: Path | None) -> list[str]:
    """Return `paths` with their common directory replaced by its local equivalent."""
    prefix = get_common_directory(paths)
    suffixes = [path[len(prefix) :] for path in paths]
    sample = suffixes[:: -(-len(suffixes) // SAMPLE_SIZE)]
    for roots in _generate_candidate_roots(Path(prefix), list_directory, data_directory):
        match_counts = {
            root: sum(bool(_find_file(f"{root}/{suffix}")) for suffix in sample) for root in roots
        }
        if max_count := max(match_counts.values(), default=0):
            best_roots = [root for root, count in match_counts.items() if count == max_count]
            if len({root.resolve() for root in best_roots}) > 1:
                raise UserError(
                    f"its images could be in {best_roots[0]} or in {best_roots[1]}. "
                    "Change --data, or use absolute paths."
                )
            return [f"{best_roots[0]}/{suffix}" for suffix in suffixes]
    return paths


def _generate_candidate_roots(
    prefix: Path, list_directory: Path, data_directory: Path | None
) -> Iterator[list[Path]]:
    """Yield groups of equally likely local equivalents of `prefix`, the most likely first.

    The order matters because the domains of a dataset may use the same file names.
    """
    bases = [data_directory, list_directory] if data_directory else [list_directory]
    yield [base / prefix for base in bases]
    yield from ([base / prefix] for base in (*list_directory.absolute().parents, Path.cwd()))
    components = prefix.parts[bool(prefix.anchor) :]
    for tail in (components[start:] for start in range(len(components) + 1)):
        yield [base.joinpath(*tail) for base in bases]
        if set(map(normalize_name, tail)) - GENERIC_NAMES:
            if data_directory:
                yield [path.joinpath(*tail[1:]) for path in find_by_name(data_directory, tail[0])]
            # --data may be one domain's directory, while the list refers to a sibling domain.
            yield from (
                [parent.joinpath(*tail)] for base in bases for parent in base.absolute().parents[:2]
            )
