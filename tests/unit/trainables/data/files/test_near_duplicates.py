"""Near-duplicate detection."""

import numpy as np

from trainables.data.files.near_duplicates import ImageSet, find_near_duplicates


def test_frames_of_a_fixed_camera_are_not_near_duplicates():
    rng = np.random.default_rng(0)
    scene = rng.integers(50, 200, (10, 10))
    frames = (scene + rng.normal(0, 2, (400, 10, 10))).astype(np.uint8)
    first, second = (ImageSet(half[:, None], half) for half in np.split(frames, 2))
    assert not find_near_duplicates(first, second).any()
