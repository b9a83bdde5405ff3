"""Splitting a fingerprint into its digests."""

import pytest

from tuner.storage.fingerprints import parse_fingerprint


@pytest.mark.parametrize(
    ("fingerprint", "expected"),
    [
        ("d5", ("d5", "", "")),
        ("d5+c0", ("d5", "", "c0")),
        ("d5-a1", ("d5", "a1", "")),
        ("d5-a1-b2+c0", ("d5", "a1-b2", "c0")),
    ],
)
def test_parse_fingerprint_separates_data_weights_and_code(fingerprint, expected):
    assert parse_fingerprint(fingerprint) == expected
