"""The fingerprint of a study or a model, which has the form `DATA[-WEIGHTS...][+CODE]`."""

from typing import NamedTuple


class FingerprintParts(NamedTuple):
    """The digests in a fingerprint. An absent one is the empty string."""

    data: str  # the images and their labels
    weights: str  # the user's weights files
    code: str  # the plug-in's source code


def parse_fingerprint(fingerprint: str) -> FingerprintParts:
    """Split `fingerprint` into its digests."""
    inputs, _, code = fingerprint.partition("+")
    data, _, weights = inputs.partition("-")
    return FingerprintParts(data, weights, code)
