"""Device and precision selection. The hardware queries are mocked, so no GPU is needed."""

import pytest
import torch
from support.training import run_training, shrink_splits

from trainables.config import RunOptions
from trainables.training import devices
from tuner.execution import local_resources

PYPI_TARGETS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
V100 = (7, 0)


@pytest.fixture
def mock_gpus(monkeypatch):
    def mock(*capabilities, targets=PYPI_TARGETS, driver_works=True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_works)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)

    devices._warn_once.cache_clear()
    return mock


@pytest.mark.parametrize(
    ("capability", "targets", "expected_device"),
    [
        (V100, PYPI_TARGETS, "cpu"),
        (V100, ["sm_50", "sm_70", "sm_90"], "cuda"),
        ((7, 5), PYPI_TARGETS, "cuda"),
        ((8, 9), PYPI_TARGETS, "cuda"),
        ((9, 0), ["sm_90a"], "cuda"),
        ((10, 3), PYPI_TARGETS, "cuda"),
        ((12, 0), ["sm_90"], "cpu"),
        ((12, 0), ["sm_90", "compute_90"], "cuda"),
    ],
)
def test_gpu_is_used_only_if_torch_has_kernels(capability, targets, expected_device, mock_gpus):
    mock_gpus(capability, targets=targets)
    assert devices.select_device().type == expected_device
    assert local_resources.count_gpus() == (expected_device == "cuda")


@pytest.mark.parametrize(("driver_works", "cause"), [(True, "Tesla V100"), (False, "initialize")])
def test_unusable_gpu_is_reported_once(driver_works, cause, mock_gpus, capsys):
    mock_gpus(V100, driver_works=driver_works)
    assert (devices.select_device().type, local_resources.count_gpus()) == ("cpu", 0)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "the CPU is used" in line


def test_machine_without_gpu_prints_no_warning(mock_gpus, capsys):
    mock_gpus(driver_works=False)
    assert devices.select_device().type == "cpu"
    assert not capsys.readouterr().err


def test_run_with_unusable_gpu_trains_on_the_cpu_and_reports_it(mock_gpus, demo):
    mock_gpus(V100)
    (result,) = run_training(shrink_splits(demo), RunOptions(use_gpu=True), steps=1)
    assert result.device == "cpu"


@pytest.mark.parametrize(
    ("cpu_name", "features", "expected"),
    [
        ("AMD EPYC", ["avx512_bf16"], "bfloat16"),
        ("AMD EPYC", [], "float32"),
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], "bfloat16"),
        ("Intel Xeon", ["avx512_bf16"], "float32"),
    ],
)
def test_auto_precision_is_bfloat16_only_where_faster(cpu_name, features, expected, monkeypatch):
    capabilities = {"cpu_name": cpu_name} | dict.fromkeys(features, True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert devices.resolve_precision("auto", torch.device("cpu")) == expected
