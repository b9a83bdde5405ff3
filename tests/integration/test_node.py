"""Node setup: installation with the real pip and empty wheels, the ~/.bashrc hook, and slurm.sh."""

import json
import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import pip
import pytest
import yaml
from support.cli import ROOT

from tuner.remote import node

PYPI_BUILD = {"torch==2.16.0", "torchvision==0.29.2", "triton==3.9.0", "nvidia-cudnn-cu13==9"}
CUSTOM_BUILD = {"torch==2.14.0+cu126", "torchvision==0.29.0+cu126", "triton==3.7.0"}


def write_wheels(directory, pins):
    """Write an empty wheel for each pin. torchvision requires torch, which requires the others."""
    directory.mkdir(exist_ok=True)
    for pin in pins:
        name, version = pin.split("==")
        requirements = {
            "torch": [other for other in pins if not other.startswith("torch")],
            "torchvision": ["torch>=2.14"],
        }.get(name, [])
        stem = f"{name.replace('-', '_')}-{version}"
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
        with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata))
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.mark.parametrize(
    ("head_build", "installed_build", "expected_build"),
    [
        (None, set(), PYPI_BUILD),
        (None, CUSTOM_BUILD, CUSTOM_BUILD),
        (PYPI_BUILD, set(), PYPI_BUILD),
        (PYPI_BUILD, CUSTOM_BUILD, CUSTOM_BUILD),
        (CUSTOM_BUILD, set(), PYPI_BUILD),
    ],
    ids=["new head", "custom head", "new worker", "custom worker", "new worker of a custom head"],
)
def test_install_keeps_a_custom_torch_build(head_build, installed_build, expected_build, tmp_path):
    write_wheels(tmp_path / "index", PYPI_BUILD)
    write_wheels(tmp_path / "index", {"ray==1", "ray==2"})
    write_wheels(tmp_path / "custom", installed_build)
    (setup_directory := tmp_path / ".uda-tuner/setup").mkdir(parents=True)
    (setup_directory / "pyproject.toml").write_text(
        'project.dependencies = ["ray", "torch>=2.16", "torchvision>=0.29"]'
    )
    (setup_directory / "matched.json").write_text(
        json.dumps({"packages": ["ray==1", *(head_build or [])]})
    )
    Path("ray_bootstrap_config.yaml").write_text('{"provider": {}}')
    Path("tools").mkdir()
    Path("tools/pip").symlink_to(Path(pip.__file__).parent)
    environment = {
        "HOME": tmp_path,
        "PYTHONPATH": tmp_path / "tools",
        "PIP_CONFIG_FILE": os.devnull,
    }
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "index"}

    def run_command(*command):
        return subprocess.check_output(command, env=environment, text=True)

    run_command(sys.executable, "-m", "venv", "--without-pip", ".uda-tuner/venv")
    pip_command = (".uda-tuner/venv/bin/python", "-m", "pip")
    if installed_build:
        run_command(*pip_command, "install", *Path("custom").iterdir())
    run_command(
        sys.executable, ROOT / "tuner/remote/node.py", "install", "worker" if head_build else "head"
    )
    expected_ray = "ray==1" if head_build else "ray==2"
    assert set(run_command(*pip_command, "list", "--format=freeze").split()) == {
        expected_ray,
        *expected_build,
    }


@pytest.mark.parametrize("hard_limit", [2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]])
def test_slurm_script_raises_the_open_file_limit_on_each_node(hard_limit, tmp_path):
    stubs = {
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; ulimit -Sn 1024; exec "$@"',
        "ray": 'echo "$1 $(ulimit -Sn)" >&2',
        "python": "echo 127.0.0.1",
        "sleep": "",
        "uda-tuner": "",
    }
    for name, script in stubs.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURMD_NODENAME": "head"}
    for name in ("JOB_ID", "CPUS_PER_TASK", "MEM_PER_NODE", "JOB_NUM_NODES"):
        environment[f"SLURM_{name}"] = "2"
    command = ["bash", "-c", f'ulimit -n {hard_limit}; exec bash "$0"', ROOT / "cluster/slurm.sh"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stderr.splitlines() == [f"start {min(65536, hard_limit)}"] * 2


def test_bashrc_hook_intercepts_only_the_command_of_ray_down(tmp_path):
    stubs = "ray() { echo original; }; python3() { echo intercepted; }"
    Path(".bashrc").write_text(stubs + node.BASHRC_HOOK)

    def run_as_ray_launcher(command):
        script = f"source ~/.bashrc; export OMP_NUM_THREADS=1 PYTHONWARNINGS=ignore && ({command})"
        environment = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
        return subprocess.check_output(["bash", "-c", script], env=environment, text=True).strip()

    assert run_as_ray_launcher("ray stop") == "original"
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    Path("ray_bootstrap_config.yaml").write_text(json.dumps(config))
    assert run_as_ray_launcher("ray stop") == "intercepted"
    assert run_as_ray_launcher("ray status") == "original"
    assert run_as_ray_launcher("export A=1; ray stop") == "original"
