"""The append-only feature cache."""

import os
import uuid

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trainables.features.cache import GRID_SIZE, KEY_DTYPE, FeatureCache


def create_rows(numbers):
    """Return keys, which may end in a null byte, and features that are filled with `numbers`."""
    keys = np.array(
        [bytes([number + 1]) * 15 + bytes([number % 2]) for number in numbers], KEY_DTYPE
    )
    return keys, np.multiply.outer(np.array(numbers), np.ones((GRID_SIZE, GRID_SIZE, 3)))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 20), min_size=1, max_size=5),
            st.sampled_from(["keys", "features.3"]),
            st.integers(0, 150),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_truncation_never_pairs_a_key_with_the_features_of_another(appends):
    cache, (all_keys, _) = FeatureCache(uuid.uuid4().hex), create_rows(range(21))
    for numbers, file_name, lost_bytes in appends:
        cache.append_features(*create_rows(numbers))
        features = cache.find_features(all_keys)
        assert set(numbers) <= set(cached := np.flatnonzero(features.rows >= 0))
        assert np.array_equal(np.asarray(features[cached]).mean((1, 2, 3)), cached)
        path = cache.directory / file_name
        os.truncate(path, max(0, path.stat().st_size - lost_bytes))


def test_cache_is_private_and_starts_empty():
    cache = FeatureCache("name")
    assert cache.find_features(create_rows([1, 2])[0]).rows.tolist() == [-1, -1]
    assert cache.directory.parent.stat().st_mode & 0o077 == 0
