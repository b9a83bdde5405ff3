"""Stratified hold-out sets."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainables.data.splits import LabeledImages


@given(st.lists(st.integers(0, 5), min_size=2, max_size=200), st.data())
def test_hold_out_is_stratified(labels, data):
    count = data.draw(st.integers(1, len(labels) - 1))
    rest, held_out = LabeledImages(np.arange(len(labels)), np.array(labels)).hold_out(count)
    assert len(held_out) == count
    assert sorted([*rest.images, *held_out.images]) == list(range(len(labels)))
    expected_counts = np.bincount(labels, minlength=6) * count / len(labels)
    assert np.abs(np.bincount(held_out.labels, minlength=6) - expected_counts).max() <= 1
