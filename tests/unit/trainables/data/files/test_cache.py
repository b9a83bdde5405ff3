"""The cache of decoded images."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.images import GRAY, RGB, create_domain, save_image

from trainables.data.files import cache
from trainables.data.files.cache import load_images
from trainables.data.files.decoding import decode_image
from trainables.errors import UserError


def load_cached_images(paths, resolution):
    return load_images(paths, resolution, {})[0]


def test_error_lists_all_unreadable_images():
    paths = [path for path, _ in create_domain("a", 2)]
    Path(paths[0]).write_bytes(b"")
    Path(paths[3]).write_bytes(Path(paths[3]).read_bytes()[:200])
    Path("a/broken.jpg").symlink_to("nowhere")
    with pytest.raises(UserError, match="3 of the images cannot be read") as error:
        load_cached_images([*paths, "a/broken.jpg"], 24)
    assert [path in str(error.value) for path in paths] == [index in (0, 3) for index in range(6)]
    assert "truncated" in str(error.value)


@pytest.fixture
def decode_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(
        cache, "decode_image", lambda *arguments: calls.append(1) or decode_image(*arguments)
    )
    return calls


def test_cache_decodes_only_new_or_changed_content(decode_calls):
    paths = [str(save_image(f"a/{index}.bmp")) for index in range(5)]
    before = load_cached_images(paths, 24)
    expected = np.asarray(before)
    shutil.copytree("a", "b")
    assert (
        np.asarray(load_cached_images([path.replace("a/", "b/") for path in paths], 24)) == expected
    ).all()
    assert len(decode_calls) == 5
    status = os.stat(paths[2])  # noqa: PTH116
    save_image(paths[2], Image.fromarray(GRAY))
    os.utime(paths[2], ns=(status.st_atime_ns, status.st_mtime_ns))  # the size is also unchanged
    assert (np.asarray(load_cached_images(paths, 24))[2, 0] == GRAY).all()
    assert len(decode_calls) == 6
    assert (np.asarray(before) == expected).all()  # a running study keeps its images


def test_cache_batches_gray_and_color_images_of_any_size():
    images = (Image.fromarray(GRAY), Image.fromarray(RGB), Image.new("RGB", (7, 300), "red"))
    batch = np.asarray(
        load_cached_images(
            [str(save_image(f"{index}.png", image)) for index, image in enumerate(images)], 24
        )
    )
    assert (batch[0] == GRAY).all()
    assert (batch[1] == RGB.transpose(2, 0, 1)).all()
    assert (batch[2].T == [255, 0, 0]).all()


def test_cached_images_are_pickled_without_pixels():
    assert (
        len(pickle.dumps(load_cached_images([path for path, _ in create_domain("a")], 200))) < 3000
    )


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(b"short")])
def test_corrupt_cache_is_rebuilt(corrupt_file):
    paths = [path for path, _ in create_domain("a", 2)]
    first = load_cached_images(paths, 24)
    expected = np.asarray(first)
    corrupt_file(Path(first.path))
    assert (np.asarray(load_cached_images(paths[::-1], 24)) == expected[::-1]).all()


def test_cache_supports_concurrent_writers():
    path_lists = [[path for path, _ in create_domain(name, 30)] for name in "ab"]
    path_lists.append(path_lists[0] + path_lists[1])
    for paths, images in zip(
        path_lists, ThreadPoolExecutor(3).map(load_cached_images, path_lists, [24] * 3), strict=True
    ):
        assert (np.asarray(images)[:, 0] == [np.asarray(Image.open(path)) for path in paths]).all()
