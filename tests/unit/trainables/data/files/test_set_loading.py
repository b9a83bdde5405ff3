"""Loading sets with over 8 bits per sample, elongated images and animations."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.custom_datasets import load_custom_splits, write_tiff_set
from support.images import GRAY, create_domain, create_image, save_image

from tuner.execution import artifacts


def get_sorted_means(images):
    return np.sort(np.asarray(images).mean((1, 2, 3)))


def set_first_pixel(pixels, value):
    pixels[0, 0] = value
    return pixels


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, index: (x * (1.01 if index % 2 else 1)).astype("f4"),
        lambda x, index: set_first_pixel((x * 4095).astype("u2"), 4096 * (index % 2)),
        lambda x, index: set_first_pixel((x * 4095).astype("u2"), 65535),
        lambda x, index: set_first_pixel(x, [np.nan, np.inf, -3.4e38][index % 3]),
        lambda x, index: (x - 1).astype("f4"),
        lambda x, index: (x * 2048 - 1024).astype("i2"),
        lambda x, index: (x * 1024 + 30_720).astype("u2"),
        lambda x, index: (x / 1024).astype("f2"),
        lambda x, index: (x * 4095).astype("u2") if index % 2 else x,
        lambda x, index: (x * 4095).astype("u2") if index % 2 else (x * 255).astype("u1"),
    ],
    ids="1.01 4096 hot nan negative signed offset half mixed-types mixed-depths".split(),  # noqa: SIM905
)
def test_load_scales_all_images_of_a_set_equally(convert):
    create_domain("a", 2)
    expected = np.array(list(write_tiff_set("b", convert).values()))[:, None]
    data = load_custom_splits()
    assert get_sorted_means(data.target) == pytest.approx(get_sorted_means(expected), rel=0.07)
    assert sum(message.startswith("Pixel range of b: ") for message in data.messages) == 1


def test_load_keeps_a_dark_image_dark():
    create_domain("a", 2)
    write_tiff_set("b", lambda x, index: (x * (65535 if index else 4000)).astype("u2"))
    assert sorted(np.asarray(load_custom_splits().target).max((1, 2, 3)))[:2] == [16, 255]


def test_test_set_shares_the_target_range_unless_its_scale_differs():
    create_domain("a", 2)
    write_tiff_set("b", lambda x, index: x)
    write_tiff_set("dim", lambda x, index: x / 2)
    write_tiff_set("other", lambda x, index: x * 256)
    assert np.asarray(load_custom_splits(test="dim").test.images).max() == 128
    assert np.asarray(load_custom_splits(test="other").test.images).mean() < 128


def test_artifact_names_and_cache_keys_depend_on_pixel_range():
    create_domain("a", 2)
    write_tiff_set("b", lambda x, index: x.astype("f4"))
    names = {
        artifacts.create_image_artifacts(load_custom_splits(split_version=version))[1][0].name
        for version in (1, 2)
    }
    before = load_custom_splits()
    tifffile.imwrite("b/down/bright.tif", GRAY / 128)
    after = load_custom_splits()
    assert len(names) == 2
    assert after.pixel_ranges != before.pixel_ranges
    assert not set(after.target.index["key"]) & set(before.target.index["key"])
    assert set(before.validation.images.index["pixel_digest"]) <= set(
        after.validation.images.index["pixel_digest"]
    )


def test_load_counts_animations():
    create_domain("a", 2)
    create_domain("b", 2)
    save_image("b/down/film.gif", save_all=True, append_images=[create_image(1, "second")])
    assert "Only the first frame is used: 1 of b are animations." in load_custom_splits().messages


@pytest.mark.parametrize("is_vertical", [False, True])
def test_load_keeps_the_strokes_of_a_text_line(is_vertical):
    create_domain("a", 2)
    line = np.tile(np.repeat(np.uint8([0, 255]), 4), (28, 140))  # 1120 x 28
    save_image("b/line.png", Image.fromarray(line.T if is_vertical else line))
    data = load_custom_splits(112)
    assert np.asarray(data.target).std() > 0.6 * line.std()
    assert any(
        message.startswith("Wrapped into rows before resizing: 1 of b") for message in data.messages
    )
