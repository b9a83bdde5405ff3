"""An on-disk cache of feature maps, keyed by image and read through a memory map.

Each extractor and view has two append-only files with one row per image: `keys`, and `features`,
float16 [N, GRID_SIZE, GRID_SIZE, depth]. A key is written after its features are synced, so the
cache remains valid after a crash.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
from filelock import FileLock

from trainables.data.tasks import get_cache_directory
from trainables.errors import UserError, add_error_context, check_writable

CACHE_VERSION = 1  # covers both the extraction and the file layout
GRID_SIZE = 4  # feature maps are pooled to this height and width
READ_CHUNK_SIZE = 256  # rows
KEY_DTYPE, FEATURE_DTYPE = np.dtype("S16"), np.dtype("<f2")


@lru_cache(maxsize=8)
def _map_features(path: str, row_count: int, depth: int) -> np.ndarray:
    shape = (row_count, GRID_SIZE, GRID_SIZE, depth)
    return np.memmap(path, FEATURE_DTYPE, "r", shape=shape).view(np.ndarray)


@dataclass(frozen=True)
class CachedFeatures:
    """A lazy float16 array [N, depth, GRID_SIZE, GRID_SIZE]. It is pickled without its values."""

    path: str  # absolute, or relative to the reading node's cache directory
    row_count: int  # the number of rows to map
    depth: int
    rows: np.ndarray  # int64 [N]
    # `load_features` standardizes with these, which is faster in torch.
    center: np.ndarray | float = 0.0  # [depth]
    deviation: float = 1.0

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.rows), self.depth, GRID_SIZE, GRID_SIZE

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[indices])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        path = os.path.join(get_cache_directory(), self.path)  # noqa: PTH118
        return np.moveaxis(_map_features(path, self.row_count, self.depth)[self.rows], 3, 1)

    def iterate_bytes(self) -> Iterator[bytes]:
        """Yield the content of a features file that has only these rows, in chunks."""
        for start in range(0, len(self), READ_CHUNK_SIZE):
            yield np.moveaxis(np.asarray(self[start : start + READ_CHUNK_SIZE]), 1, 3).tobytes()


class FeatureCache:
    """The features of one extractor and view, which `name` identifies."""

    def __init__(self, name: str) -> None:
        self.directory = get_cache_directory() / f"features-v{CACHE_VERSION}" / name
        with add_error_context("the feature cache (set XDG_CACHE_HOME to move it)"):
            check_writable(self.directory)
        self.directory.parent.mkdir(0o700, parents=True, exist_ok=True)  # images may be private
        self.directory.mkdir(exist_ok=True)
        self.keys_path = self.directory / "keys"
        self.lock = FileLock(self.directory / "lock")

    def _measure_files(self) -> tuple[int, int]:
        """Return the number of complete rows, and their depth, which is the file's suffix."""
        if not (self.keys_path.exists() and (paths := list(self.directory.glob("features.*")))):
            return 0, 0
        depth = int(paths[0].suffix[1:])
        row_bytes = GRID_SIZE**2 * depth * FEATURE_DTYPE.itemsize
        key_count = self.keys_path.stat().st_size // KEY_DTYPE.itemsize
        return min(key_count, paths[0].stat().st_size // row_bytes), depth

    def find_features(self, keys: np.ndarray) -> CachedFeatures:
        """Return the features of `keys`. The row of a key that is not cached is -1."""
        with self.lock:
            row_count, depth = self._measure_files()
            rows = np.full(len(keys), -1)
            if row_count:
                stored = np.fromfile(self.keys_path, KEY_DTYPE, row_count)
                order = stored.argsort(kind="stable")
                nearest = order[stored.searchsorted(keys, sorter=order).clip(max=row_count - 1)]
                rows = np.where(stored[nearest] == keys, nearest, -1)
        return CachedFeatures(str(self.directory / f"features.{depth}"), row_count, depth, rows)

    def check_disk_space(self, required_bytes: int) -> None:
        """Raise `UserError` if `required_bytes` do not fit on the cache's disk."""
        if required_bytes > shutil.disk_usage(self.directory).free:
            raise UserError(
                f"the features need about {required_bytes / 2**30:.1f} GiB, which exceeds the free "
                f"disk space in {self.directory.parent}. Set XDG_CACHE_HOME to a larger disk."
            )

    def append_features(self, keys: np.ndarray, features: np.ndarray) -> None:
        """Store `features` [N, GRID_SIZE, GRID_SIZE, depth] under `keys` [N]."""
        features_path = self.directory / f"features.{features.shape[3]}"
        with self.lock:
            row_count, _ = self._measure_files()
            contents = {features_path: features.astype(FEATURE_DTYPE), self.keys_path: keys}
            for path, array in reversed(contents.items()):  # drops the rest of a partial write
                path.touch()
                os.truncate(path, row_count * array.nbytes // len(array))
            for path, array in contents.items():
                with path.open("ab") as file:
                    file.write(array.tobytes())
                    file.flush()
                    os.fsync(file.fileno())
