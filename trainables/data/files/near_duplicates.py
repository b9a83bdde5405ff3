"""Detection of near-duplicates (resized or recompressed copies), by thumbnail and then in full."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainables.data.files.decoding import THUMBNAIL_SIZE
from trainables.data.splits import Images

# docs/images.md has the recall and the false positive counts for these values.
FREQUENCY_COUNT = 4  # DCT frequencies per axis in the k-d tree's feature vectors
CANDIDATE_COUNT = 16
MAX_DISTANCE = 6.0  # root mean square, in gray levels
MAX_DISTANCE_RATIO = 0.4  # relative to the distance of the median candidate
MIN_LAPLACIAN = 4  # in gray levels; a pixel with a larger magnitude counts as fine detail
MIN_DETAIL_AGREEMENT = 0.7  # unrelated images score about 0.5
MAX_BLUR = 0.5  # as a multiple of the Laplacian
BATCH_SIZE = 2048


class ImageSet(NamedTuple):
    """Images with their grayscale thumbnails."""

    images: Images  # [N, C, H, W]
    thumbnails: np.ndarray  # uint8 [N, S, S]


def find_near_duplicates(queries: ImageSet, references: ImageSet) -> np.ndarray:
    """Return whether each of `queries` is a near-duplicate of one of `references`, as bool [Q]."""
    is_duplicate = np.zeros(len(queries.images), bool)
    if not (len(queries.images) and len(references.images)):
        return is_duplicate
    for query, reference in _match_thumbnails(queries.thumbnails, references.thumbnails):
        # Thumbnails average out the texture and noise that distinguish similar images.
        first = np.asarray(queries.images[query : query + 1]).mean(1, np.float32)
        second = np.asarray(references.images[reference : reference + 1]).mean(1, np.float32)
        is_duplicate[query] = _compute_detail_agreement(first, second) > MIN_DETAIL_AGREEMENT
    return is_duplicate


def _compute_detail_agreement(first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of pixels with fine detail in both images whose Laplacian signs agree."""
    from scipy.ndimage import laplace

    first, second = laplace(first), laplace(second)
    products = (first * second)[np.minimum(np.abs(first), np.abs(second)) > MIN_LAPLACIAN]
    return float((products > 0).mean()) if products.size else 1.0


def _match_thumbnails(queries: np.ndarray, references: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the index of each query that matches a reference, and that of the reference.

    A match is near one reference, and much nearer to it than to the next ones (Lowe's ratio test).
    The ratio keeps uniformly similar images, such as frames of a fixed camera, from matching.
    """
    from scipy.spatial import KDTree

    tree = KDTree(_compute_low_frequencies(references), balanced_tree=False)
    ranks = range(1, min(CANDIDATE_COUNT, len(references)) + 1)
    for start in range(0, len(queries), BATCH_SIZE):
        batch = queries[start : start + BATCH_SIZE]
        # An exact search in 16 dimensions would visit most of the tree for each query.
        _, candidates = tree.query(_compute_low_frequencies(batch), ranks, eps=2)
        residuals = _compute_residual(batch[:, None].astype(np.float32), references[candidates])
        distances = np.sqrt(np.square(residuals).mean((2, 3)))
        median_distance = np.sort(distances)[:, len(ranks) // 2] if len(ranks) > 1 else np.inf
        limit = np.minimum(MAX_DISTANCE, MAX_DISTANCE_RATIO * median_distance)
        for index in np.flatnonzero(distances.min(1) < limit).tolist():
            yield start + index, candidates[index, distances[index].argmin()]


def _compute_low_frequencies(thumbnails: np.ndarray) -> np.ndarray:
    """Return the lowest DCT coefficients. [N, S, S] -> [N, FREQUENCY_COUNT ** 2]."""
    from scipy.fft import dct

    basis = dct(np.eye(THUMBNAIL_SIZE, dtype=np.float32), axis=0, norm="ortho")[:FREQUENCY_COUNT]
    return thumbnails.reshape(len(thumbnails), -1) @ np.kron(basis, basis).T


def _compute_residual(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the difference that blur does not explain. [..., H, W], [..., H, W] -> [..., H, W].

    Resizing blurs an image, which to first order adds a multiple of its Laplacian.
    """
    from scipy.ndimage import laplace

    axes = (-2, -1)
    difference, laplacian = second - first, laplace((second + first) / 2, axes=axes)
    energy = np.square(laplacian).sum(axes, keepdims=True) + 1e-6
    blur = ((difference * laplacian).sum(axes, keepdims=True) / energy).clip(-MAX_BLUR, MAX_BLUR)
    return difference - blur * laplacian
