"""An on-disk cache of decoded images, keyed by file content and read through a memory map.

Each resolution has a SQLite index and one pack file of planes, uint8 [P, resolution, resolution].
A grayscale image has one plane and a color image has three. The pack file is append-only, so new
images do not affect a running study. A key also covers the pixel ranges, so one file can have
several entries.
"""

import json
import os
import shutil
import sqlite3
import struct
import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainables.data.files.decoding import (
    THUMBNAIL_SIZE,
    DecodedImage,
    compute_digest,
    decode_image,
    map_image_files,
)
from trainables.data.files.ranges import PixelRanges
from trainables.data.tasks import get_cache_directory
from trainables.errors import UserError, add_error_context, check_writable

CACHE_VERSION = 1  # covers both the decoding and the file layout
# The columns of `images` are the fields of INDEX_DTYPE, under their stored names.
SCHEMA = """
CREATE TABLE IF NOT EXISTS pack (name, planes);
CREATE TABLE IF NOT EXISTS images (content PRIMARY KEY, look, first, planes) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, stamp, content) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS metadata (content PRIMARY KEY, record) WITHOUT ROWID;
"""
SELECT_IMAGES = "SELECT images.*, record FROM images LEFT JOIN metadata USING (content)"
INDEX_DTYPE = np.dtype(
    [("key", "S16"), ("pixel_digest", "S16"), ("plane_offset", "i8"), ("plane_count", "i8")]
)
METADATA_DTYPE = np.dtype(
    [
        ("thumbnail", "u1", (THUMBNAIL_SIZE, THUMBNAIL_SIZE)),
        # `sample_type` is empty for a file with 8 bits per sample.
        ("bounds", [("sample_type", "S7"), ("low", "<f8"), ("high", "<f8")]),
        ("is_wrapped", "?"),
        ("is_animated", "?"),
    ]
)
METADATA_STRUCT = struct.Struct(f"<{THUMBNAIL_SIZE**2}s7sdd??")  # one METADATA_DTYPE record


@lru_cache(maxsize=4)
def _map_pack_file(path: str, plane_count: int, resolution: int) -> np.ndarray:
    shape = (plane_count, resolution, resolution)
    return np.memmap(get_cache_directory() / path, np.uint8, "r", shape=shape).view(np.ndarray)


@dataclass(frozen=True)
class CachedImages:
    """A lazy uint8 array [N, C, H, W] over a pack file. It is pickled without its pixels."""

    path: str  # of the pack file; absolute, or relative to the reading node's cache directory
    plane_count: int  # the number of planes to map
    resolution: int
    channels: int
    index: np.ndarray  # INDEX_DTYPE [N]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.index), self.channels, self.resolution, self.resolution

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return replace(self, index=self.index[indices])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        # The modulo repeats the single plane of a grayscale image in every channel.
        channel_offsets = np.arange(self.channels) % self.index["plane_count"][:, None]
        planes = _map_pack_file(self.path, self.plane_count, self.resolution)
        return planes[self.index["plane_offset"][:, None] + channel_offsets]


def load_images(
    paths: Sequence[str], resolution: int, ranges: PixelRanges | None = None
) -> tuple[CachedImages, np.ndarray]:
    """Load image files through the cache, and decode only those that it does not contain.

    Args:
        paths: The image files.
        resolution: The height and width of the decoded images.
        ranges: The pixel ranges, as for `decode_image`.

    Returns:
        The images and their METADATA_DTYPE records. There are no records if `ranges` is None.
    """
    directory = get_cache_directory() / f"images-v{CACHE_VERSION}" / str(resolution)
    with add_error_context("the image cache (set XDG_CACHE_HOME to move it)"):
        check_writable(directory)
    directory.parent.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
    directory.mkdir(exist_ok=True)
    try:
        with closing(sqlite3.connect(directory / "index.db", timeout=600)) as connection:
            return _ImageCache(connection, directory, resolution, ranges).load_images(paths)
    except sqlite3.DatabaseError as error:
        raise UserError(
            f"cannot use the image cache: {error}. It is safe to delete {directory}."
        ) from None


def _get_file_signature(path: str) -> str:
    """Return a string that changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return ""  # the error is reported when the file is read
    # Copying can preserve a file's size and mtime, but not its ctime.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _serialize_metadata(image: DecodedImage) -> bytes:
    sample_type, low, high = image.bounds or ("", 0, 0)
    return METADATA_STRUCT.pack(
        image.thumbnail, sample_type.encode(), low, high, image.is_wrapped, image.is_animated
    )


class _ImageCache:
    """The index and the pack file of one resolution."""

    def __init__(
        self,
        connection: sqlite3.Connection,
        directory: Path,
        resolution: int,
        ranges: PixelRanges | None,
    ) -> None:
        self.connection, self.resolution, self.ranges = connection, resolution, ranges
        self.key_suffix = b"" if ranges is None else b"\0" + json.dumps(dict(ranges)).encode()
        connection.executescript(SCHEMA)
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            name, plane_count = connection.execute("SELECT * FROM pack").fetchone() or ("none", 0)
            path = directory / name
            if not path.exists() or path.stat().st_size < plane_count * resolution**2:
                # With a new name, a running study cannot read the new file at its old offsets.
                path.unlink(missing_ok=True)
                (path := directory / f"{uuid.uuid4().hex}.planes").touch()
                for table in ("pack", "images", "files", "metadata"):
                    connection.execute(f"DELETE FROM {table}")
                connection.execute("INSERT INTO pack VALUES (?, 0)", [path.name])
        self.pack_path = path

    def _make_path_key(self, path: str) -> bytes:
        return os.fsencode(path) + self.key_suffix

    def _select_unchanged_files(self, signatures: dict[str, str]) -> dict[str, tuple]:
        """Return the SELECT_IMAGES row of each path whose stored signature is still current."""
        query = f"{SELECT_IMAGES} JOIN files USING (content) WHERE path=? AND stamp=?"
        with self.connection:
            self.connection.execute("BEGIN")  # acquires the lock once for all queries
            cursors = (
                (path, self.connection.execute(query, (self._make_path_key(path), signature)))
                for path, signature in signatures.items()
            )
            return {path: row for path, cursor in cursors if (row := cursor.fetchone())}

    def load_images(self, paths: Sequence[str]) -> tuple[CachedImages, np.ndarray]:
        signatures = {path: _get_file_signature(path) for path in paths}
        rows = self._select_unchanged_files(signatures)
        if new_paths := [path for path in signatures if path not in rows]:
            entries = {key: entry for key, *entry in self.connection.execute(SELECT_IMAGES)}

            def decode_if_new(content: bytes) -> tuple[bytes, DecodedImage | None]:
                key = compute_digest(content)  # a moved or copied file keeps its key
                key = compute_digest(key + self.key_suffix) if self.key_suffix else key
                return key, (
                    None if key in entries else decode_image(content, self.resolution, self.ranges)
                )

            remaining_count = len(new_paths)
            for chunk in map_image_files(decode_if_new, new_paths, self.resolution, "Decoding"):
                chunk_bytes = sum(image.planes.size for _, (_, image) in chunk if image)
                self._check_disk_space(chunk_bytes / max(len(chunk), 1) * remaining_count)
                remaining_count -= len(chunk)
                self._append_images(chunk, signatures, entries)
                rows |= {path: (key, *entries[key]) for path, (key, _) in chunk}
        index = np.array([rows[path][:-1] for path in paths], INDEX_DTYPE)
        images = CachedImages(
            path=str(self.pack_path),
            plane_count=int((index["plane_offset"] + index["plane_count"]).max()),
            resolution=self.resolution,
            channels=int(index["plane_count"].max()),
            index=index,
        )
        return images, np.frombuffer(
            bytearray().join(rows[path][-1] or b"" for path in paths), METADATA_DTYPE
        )

    def _check_disk_space(self, required_bytes: float) -> None:
        if required_bytes > shutil.disk_usage(self.pack_path).free:
            raise UserError(
                f"the decoded images need about {required_bytes / 2**30:.1f} GiB, which exceeds "
                f"the free disk space in {self.pack_path.parent}. Set XDG_CACHE_HOME to a larger "
                "disk, or reduce image_size."
            )

    def _append_images(
        self,
        chunk: list[tuple[str, tuple[bytes, DecodedImage | None]]],
        signatures: dict[str, str],
        entries: dict[bytes, list],
    ) -> None:
        """Add `chunk` to the cache and to `entries`.

        The index is committed after the planes are synced, so it remains valid after a crash.
        """
        with self.connection as connection, self.pack_path.open("r+b") as pack_file:
            connection.execute("BEGIN IMMEDIATE")  # other processes may be appending too
            (plane_count,) = connection.execute("SELECT planes FROM pack").fetchone()
            pack_file.seek(plane_count * self.resolution**2)
            for path, (key, image) in chunk:
                if image and key not in entries:
                    entry = (image.pixel_digest, plane_count, len(image.planes))
                    connection.execute("REPLACE INTO images VALUES (?, ?, ?, ?)", (key, *entry))
                    if record := None if self.ranges is None else _serialize_metadata(image):
                        connection.execute("REPLACE INTO metadata VALUES (?, ?)", (key, record))
                    entries[key] = [*entry, record]
                    pack_file.write(image.planes.data)
                    plane_count += len(image.planes)
                connection.execute(
                    "REPLACE INTO files VALUES (?, ?, ?)",
                    (self._make_path_key(path), signatures[path], key),
                )
            pack_file.flush()
            os.fsync(pack_file.fileno())
            connection.execute("UPDATE pack SET planes = ?", [plane_count])
