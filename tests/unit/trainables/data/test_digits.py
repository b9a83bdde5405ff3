"""The digit datasets' readers and splits."""

import shutil

import numpy as np
import pytest
from torchvision import datasets

from trainables.data import digits, loading
from trainables.data.tasks import DataPaths
from trainables.errors import UserError


@pytest.mark.parametrize("name", ["mnist", "usps"])
def test_readers_match_torchvision(digit_data_directory, name):
    expected = getattr(datasets, name.upper())(digit_data_directory, train=False)
    dataset = digits.read_dataset(name, "test", digit_data_directory)
    assert dataset.labels.tolist() == np.asarray(expected.targets).tolist()
    assert np.abs(dataset.images[:, 0].astype(int) - np.asarray(expected.data)).max() <= 1


def test_svhn_label_10_is_digit_0(digit_data_directory):
    svhn = digits.read_dataset("svhn", "train", digit_data_directory)
    assert svhn.labels[:10].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9, 0]
    assert svhn.images.shape == (1100, 3, 32, 32)


def test_demo_target_splits_are_disjoint(demo):
    image_sets = [demo.target, demo.validation.images, demo.test.images]
    assert len({image.tobytes() for images in image_sets for image in images}) == 1797
    assert sum(map(len, image_sets)) == 1797


def test_demo_fingerprint_is_stable(demo):
    assert demo.fingerprint == "d5b528d9d5aa664b"  # stored studies cannot resume if it changes


@pytest.mark.parametrize(
    "name", ["usps.bz2", "MNIST/raw/t10k-images-idx3-ubyte", "MNIST/raw/train-labels-idx1-ubyte"]
)
def test_error_names_truncated_file(digit_data_directory, tmp_path, name):
    directory = shutil.copytree(digit_data_directory, tmp_path / "data")
    (directory / name).write_bytes((directory / name).read_bytes()[:-40])
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        loading.load_splits("usps-mnist", DataPaths(directory))
