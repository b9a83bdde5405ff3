import bz2
import os

import numpy as np
import pytest
import torch
from hypothesis import settings
from scipy.io import savemat
from support.cli import get_exit_code
from threadpoolctl import threadpool_limits

from trainables.data import loading

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["RAY_ADDRESS"] = "local"  # ignore any filled-in cluster.yaml in this checkout
# Two test files run concurrently, and oversubscribed OpenMP threads are very slow.
os.environ["OMP_NUM_THREADS"] = "1"
threadpool_limits(1)
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def demo():
    """The data splits of the demo task."""
    return loading.load_splits("demo")


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command in this process, and returns its standard output."""

    def run(*arguments):
        assert get_exit_code(arguments) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


@pytest.fixture
def run_cli_expecting_error(capsys):
    """A function that runs a command which must fail, and returns its one-line error."""

    def run(*arguments):
        assert get_exit_code(arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture(scope="session")
def digit_data_directory(tmp_path_factory):
    """A directory with random images in the file formats of MNIST, USPS and SVHN."""
    directory, rng = tmp_path_factory.mktemp("digit_data_directory"), np.random.default_rng(0)
    (mnist_directory := directory / "MNIST" / "raw").mkdir(parents=True)
    for prefix, count in (("train", 4100), ("t10k", 50)):
        images = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = (np.arange(count) % 10).astype(np.uint8)
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = np.array([0x800 + array.ndim, *array.shape], ">i4").tobytes()
            (mnist_directory / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
    for name, count in (("usps.bz2", 2000), ("usps.t.bz2", 30)):
        with bz2.open(directory / name, "wt", compresslevel=1) as file:
            for index, row in enumerate(rng.uniform(-1, 1, (count, 256))):
                features = (f"{column}:{value:.3f}" for column, value in enumerate(row, 1))
                print(index % 10 + 1, *features, "", file=file)
    pixels = rng.integers(256, size=(32, 32, 3, 1100), dtype=np.uint8)
    savemat(directory / "train_32x32.mat", {"X": pixels, "y": np.arange(1100)[:, None] % 10 + 1})
    return directory
