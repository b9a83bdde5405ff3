"""The choice of a set's pixel range."""

from trainables.data.files.ranges import Bounds, choose_ranges


def test_choose_ranges_ignores_an_outlier_image():
    bounds = [Bounds("integer", 3, 4000)] * 20 + [Bounds("integer", 0, 65535)]
    assert choose_ranges(bounds) == {"integer": (0, 4096)}
