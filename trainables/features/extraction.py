"""Adding the features that a job's configs need to its data. Only missing ones are extracted."""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from filelock import FileLock

from trainables.config import Config
from trainables.data.files.cache import CachedImages
from trainables.data.files.decoding import compute_digest
from trainables.data.splits import DataSplits, Images
from trainables.errors import UserError
from trainables.features.cache import KEY_DTYPE, CachedFeatures, FeatureCache
from trainables.features.feature_sets import FeatureSets
from trainables.features.spec import ORIGINAL_VIEW, ExtractorSpec
from trainables.progress import report_progress
from trainables.settings import FROZEN_RECIPE

CHUNK_SIZE = 32  # images; an interruption loses at most one chunk


@dataclass(frozen=True)
class ExtractionBackend:
    """Computes features in this process, on `thread_count` CPUs or on a GPU."""

    thread_count: int = 1

    def get_chunk_size(self, image_count: int) -> int:
        return CHUNK_SIZE

    def extract_chunks(
        self, spec: ExtractorSpec, view: str, data: DataSplits, chunks: Sequence[Images]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the features of each of `chunks`, in any order."""
        from trainables.features.extractor import extract_chunks

        weights_path = data.get_weights_path(spec._asdict())
        yield from enumerate(extract_chunks(spec, view, weights_path, chunks, self.thread_count))


def _compute_keys(images: Images) -> np.ndarray:
    if isinstance(images, CachedImages) and images.index["key"].all():
        return images.index["key"]
    return np.array(
        [compute_digest(np.asarray(images[row : row + 1]).tobytes()) for row in range(len(images))],
        KEY_DTYPE,
    )


def _compute_weights_digest(spec: ExtractorSpec, data: DataSplits) -> str:
    if spec.weights == "none":
        return spec.weights
    from trainables.models.pretrained import resolve_weights_file

    path = data.get_weights_path(spec._asdict()) or resolve_weights_file(
        spec.backbone, spec.weights
    )
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class _Extraction:
    """The features of one extractor for `data`."""

    spec: ExtractorSpec
    weights_digest: str
    data: DataSplits
    backend: ExtractionBackend
    deadline: float

    def load_features(self, view: str, image_sets: Sequence[Images]) -> list[CachedFeatures]:
        """Return the features of the `view` of each of `image_sets`."""
        # Images that were decoded at another resolution are resized again, and so differ slightly.
        resolutions = {images.shape[2] for images in image_sets}
        if len(resolutions) > 1:
            return [self.load_features(view, [images])[0] for images in image_sets]
        identity = [self.spec._replace(weights=self.weights_digest), view, resolutions.pop()]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
        cache = FeatureCache(f"{self.spec.backbone}-{view}-{digest}")
        keys = np.concatenate([_compute_keys(images) for images in image_sets])
        offsets = list(accumulate(map(len, image_sets), initial=0))
        if (features := cache.find_features(keys)).rows.min() < 0:
            # A concurrent command with the same images waits, and then finds them cached.
            with FileLock(cache.directory / f"{compute_digest(keys.tobytes()).hex()}.lock"):
                self._extract_missing(cache, view, image_sets, keys, offsets)
            features = cache.find_features(keys)
        return [features[start:end] for start, end in pairwise(offsets)]

    def _extract_missing(
        self,
        cache: FeatureCache,
        view: str,
        image_sets: Sequence[Images],
        keys: np.ndarray,
        offsets: Sequence[int],
    ) -> None:
        first_indices = np.sort(np.unique(keys, return_index=True)[1])
        missing = first_indices[cache.find_features(keys[first_indices]).rows < 0]
        if not (remaining_count := len(missing)):
            return
        chunk_size, chunks, chunk_keys = self.backend.get_chunk_size(len(missing)), [], []
        for images, (start, end) in zip(image_sets, pairwise(offsets), strict=True):
            indices = missing[(missing >= start) & (missing < end)]
            for chunk in np.split(indices, range(chunk_size, len(indices), chunk_size)):
                if len(chunk):
                    chunks.append(images[chunk - start])
                    chunk_keys.append(keys[chunk])
        description = "Extracting features" + ("" if view == ORIGINAL_VIEW else f" ({view} view)")
        with (
            report_progress(description, len(missing)) as advance_progress,
            closing(self.backend.extract_chunks(self.spec, view, self.data, chunks)) as results,  # type: ignore[type-var]
        ):
            for index, features in results:
                if not np.isfinite(features).all():
                    raise UserError(f"backbone={self.spec.backbone} outputs non-finite features.")
                cache.check_disk_space(features[0].nbytes * remaining_count)
                cache.append_features(chunk_keys[index], features)
                advance_progress(len(features))
                remaining_count -= len(features)
                if remaining_count and time.monotonic() > self.deadline:
                    raise UserError(
                        f"--time ran out with the features of {remaining_count:,} images left to "
                        "extract. The others are cached, so repeat the command to continue."
                    )


def add_features(
    data: DataSplits,
    configs: Sequence[Config],
    backend: ExtractionBackend,
    deadline: float = math.inf,
) -> DataSplits:
    """Return `data` with the `features` that `configs` need, if they have the frozen recipe.

    Args:
        data: The images.
        configs: A config for each extractor and each view of the target that runs may use.
        backend: Computes the features that are not cached.
        deadline: When to raise `UserError`, on `time.monotonic`.
    """
    views_by_spec: dict[ExtractorSpec, set[str]] = {}
    for settings in (
        config.build_settings() for config in configs if config.recipe == FROZEN_RECIPE
    ):
        views = views_by_spec.setdefault(ExtractorSpec.from_settings(settings), set())
        views.update(filter(None, [settings.get_target_view()]))
    features, image_sets = {}, data.get_image_sets()
    for spec, views in views_by_spec.items():
        extraction = _Extraction(spec, _compute_weights_digest(spec, data), data, backend, deadline)
        originals = extraction.load_features(ORIGINAL_VIEW, list(image_sets.values()))
        features[spec] = FeatureSets.create(
            dict(zip(image_sets, originals, strict=True)),
            {view: extraction.load_features(view, [data.target])[0] for view in sorted(views)},
            data.source.labels,
            len(data.classes),
        )
    return replace(data, features=features)


def load_run_features(config: Config, data: DataSplits) -> FeatureSets | None:
    """Return the standardized features of a run, or None unless it has the frozen recipe.

    The driver has added them to `data`, except in a user's own `Tuner`.
    """
    if config.recipe != FROZEN_RECIPE:
        return None
    settings = config.build_settings()
    if (spec := ExtractorSpec.from_settings(settings)) not in data.features:
        data = add_features(data, [config], ExtractionBackend())
    return data.features[spec].standardize(settings.get_builtin("centering"))
