"""Content-addressed files of images, features and weights, so that each reaches a node once."""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from trainables.config import Config
from trainables.data.files.cache import CACHE_VERSION, INDEX_DTYPE, CachedImages
from trainables.data.splits import DataSplits, get_weights_key
from trainables.data.tasks import get_cache_directory
from trainables.features.cache import CachedFeatures
from trainables.settings import LENETS
from tuner import filesystem

ARTIFACT_DIRECTORY = "parcels"  # the released name, within the cache directory
CHUNK_BYTES = 2**25


class Artifact(NamedTuple):
    """A content-addressed file that is read in chunks."""

    name: str  # the path relative to the cache directory
    size: int  # in bytes
    read_chunk: Callable[[int], bytes]  # returns at most CHUNK_BYTES from a byte offset

    def iterate_chunks(self, offset: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield the byte offset and the content of each chunk, starting at `offset`."""
        while offset < self.size:
            yield offset, (chunk := self.read_chunk(offset))
            offset += len(chunk)


def get_artifact_names(data: DataSplits) -> set[str]:
    """Return the names of the image, feature and weight artifacts to which `data` refers."""
    arrays = list(data.get_image_sets().values())
    for features in data.features.values():
        arrays += [*features.sets.values(), *features.target_views.values()]
    paths = {array.path for array in arrays if not isinstance(array, np.ndarray)}
    return {
        name
        for name in [*paths, *data.weight_artifacts.values()]
        if name.startswith(ARTIFACT_DIRECTORY)
    }


def _pack_array(images: np.ndarray) -> tuple[CachedImages, Artifact]:
    """Return `images`, uint8 [N, C, H, W], as a view of a new artifact, and that artifact."""
    image_count, channels, resolution, _ = images.shape
    index, pixels = np.zeros(image_count, INDEX_DTYPE), np.ascontiguousarray(images).reshape(-1)
    index["plane_offset"], index["plane_count"] = np.arange(image_count) * channels, channels
    name = f"{ARTIFACT_DIRECTORY}/{hashlib.sha256(pixels.data).hexdigest()[:32]}.planes"
    return (
        CachedImages(name, image_count * channels, resolution, channels, index),
        Artifact(name, pixels.size, lambda offset: pixels[offset : offset + CHUNK_BYTES].tobytes()),
    )


def _pack_cached_images(image_sets: Sequence[CachedImages]) -> tuple[list[CachedImages], Artifact]:
    """Return `image_sets` as views of one new artifact, and that artifact.

    The artifact contains each image once, and no other image from the local cache.
    """
    index = np.concatenate([images.index for images in image_sets])
    index = index[np.unique(index["key"], return_index=True)[1]]
    resolution, plane_counts = image_sets[0].resolution, index["plane_count"]
    new_offsets, total_planes = plane_counts.cumsum() - plane_counts, int(plane_counts.sum())
    # Viewing each plane as a grayscale image makes any byte range of the artifact a slice.
    plane_index = np.zeros(total_planes, INDEX_DTYPE)
    shifts = np.repeat(index["plane_offset"] - new_offsets, plane_counts)
    plane_index["plane_offset"], plane_index["plane_count"] = shifts + np.arange(total_planes), 1
    planes = replace(image_sets[0], channels=1, index=plane_index)
    digest = hashlib.sha256(index["key"].tobytes() + plane_counts.tobytes()).hexdigest()[:32]
    name = f"{ARTIFACT_DIRECTORY}/{digest}-{resolution}-v{CACHE_VERSION}.planes"

    def read_chunk(offset: int) -> bytes:
        start, skipped_bytes = divmod(offset, resolution**2)
        return np.asarray(planes[start:][: CHUNK_BYTES // resolution**2]).tobytes()[skipped_bytes:]

    def relocate_images(images: CachedImages) -> CachedImages:
        new_index = images.index.copy()
        new_index["plane_offset"] = new_offsets[index["key"].searchsorted(new_index["key"])]
        return replace(images, path=name, plane_count=total_planes, index=new_index)

    return (
        list(map(relocate_images, image_sets)),
        Artifact(name, total_planes * resolution**2, read_chunk),
    )


def create_image_artifacts(data: DataSplits) -> tuple[DataSplits, list[Artifact]]:
    """Return a copy of `data` that reads its pixels from artifacts, and those artifacts."""
    image_sets = data.get_image_sets()
    if cached_sets := [
        images for images in image_sets.values() if isinstance(images, CachedImages)
    ]:
        views, artifact = _pack_cached_images(cached_sets)
        artifacts = [artifact]
    else:
        pairs = (_pack_array(np.asarray(images)) for images in image_sets.values())
        views, artifacts = map(list, zip(*pairs, strict=True))
    return data.replace_images(dict(zip(image_sets, views, strict=True))), artifacts


def _stage_feature_sets(sets: Mapping[str, CachedFeatures]) -> dict[str, CachedFeatures]:
    """Copy the rows of `sets`, and no others, to one cached artifact for each of their files."""
    staged = {}
    for path in {features.path for features in sets.values()}:
        members = {name: features for name, features in sets.items() if features.path == path}
        rows = np.unique(np.concatenate([features.rows for features in members.values()]))
        packed = replace(max(members.values(), key=lambda features: features.row_count), rows=rows)
        digest = hashlib.sha256()
        for chunk in packed.iterate_bytes():
            digest.update(chunk)
        artifact_name = f"{ARTIFACT_DIRECTORY}/{digest.hexdigest()[:32]}.features"
        _cache_chunks(artifact_name, packed.iterate_bytes())
        for name, features in members.items():
            new_rows = rows.searchsorted(features.rows)
            staged[name] = CachedFeatures(artifact_name, len(rows), features.depth, new_rows)
    return staged


def stage_features(data: DataSplits) -> DataSplits:
    """Return a copy of `data` that reads its features from artifacts in this node's cache."""
    staged = {
        spec: replace(
            features,
            sets=_stage_feature_sets(features.sets),
            target_views=_stage_feature_sets(features.target_views),
        )
        for spec, features in data.features.items()
    }
    return replace(data, features=staged)


def _read_file_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def create_weight_artifacts(
    configs: Iterable[Config], existing_keys: Container[str] = ()
) -> dict[str, Artifact]:
    """Return the artifacts of the initial weights of `configs`, by `get_weights_key`.

    Keys in `existing_keys` are skipped. Pretrained weights are downloaded if necessary.
    """
    artifacts = {}
    for settings in (config.settings for config in configs):
        loads_weights = settings["backbone"] not in LENETS and settings["weights"] != "none"
        if loads_weights and (key := get_weights_key(settings)) not in existing_keys:
            from trainables.models.pretrained import resolve_weights_file

            path = Path(resolve_weights_file(str(settings["backbone"]), str(settings["weights"])))
            name = f"{ARTIFACT_DIRECTORY}/{filesystem.compute_digest(path)}.safetensors"
            artifacts[key] = Artifact(name, path.stat().st_size, partial(_read_file_chunk, path))
    return artifacts


def _cache_chunks(name: str, chunks: Iterable[bytes]) -> None:
    if not (path := get_cache_directory() / name).exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
        with FileLock(f"{path}.lock"):
            if not path.exists():
                filesystem.write_atomically(path, chunks)


def cache_artifact(artifact: Artifact) -> None:
    """Write `artifact` to the local cache. A lock lets only one concurrent run fetch it."""
    _cache_chunks(artifact.name, (chunk for _, chunk in artifact.iterate_chunks()))
