"""Selection of where a command runs, and the errors for an invalid or unreachable target."""

import socket
from pathlib import Path

import pytest
import yaml
from support.cli import ROOT

from tuner.remote import node, targets
from tuner.remote.targets import select_target

TEMPLATE = yaml.safe_load((ROOT / "cluster.yaml").read_text())


@pytest.fixture(autouse=True)
def isolate_from_real_clusters(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setattr(node, "TEMP_DIRECTORY", tmp_path / "missing")
    monkeypatch.setattr(targets, "PROJECT_ROOT", tmp_path)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    write_cluster_file()


def write_cluster_file(
    head=targets.HEAD_PLACEHOLDER, user=targets.USER_PLACEHOLDER, name="cluster.yaml", workers=()
):
    provider = {"type": "local", "head_ip": head, "worker_ips": list(workers)}
    config = TEMPLATE | {"provider": provider, "auth": {"ssh_user": user}}
    Path(name).write_text(yaml.safe_dump(config))


def test_select_target_prefers_options_to_the_environment_to_the_cluster_file(monkeypatch):
    assert select_target() is None
    write_cluster_file("gpu1.example.org", "ana")
    write_cluster_file("gpu9.example.org", "ana", "other.yaml")
    assert (select_target().host, select_target().port) == ("gpu1.example.org", 8299)
    monkeypatch.setenv("RAY_ADDRESS", "10.0.0.1:6379")
    assert select_target() == "10.0.0.1:6379"
    assert select_target(cluster=Path("other.yaml")).host == "gpu9.example.org"
    assert select_target(address="http://localhost:8265/").url == "http://localhost:8265"
    assert select_target(local=True) is None


def test_select_target_resolves_auto_to_the_last_ray_start():
    Path("ray").mkdir()
    Path("ray/ray_current_cluster").write_text("10.0.0.1:6379\n")
    assert select_target(address="auto") == "10.0.0.1:6379"


def test_select_target_ignores_the_cluster_file_of_another_tool():
    Path("cluster.yaml").write_text("kind: ClusterConfig")
    assert select_target() is None


@pytest.mark.parametrize(
    ("file_fields", "options", "expected_message"),
    [
        ({"head": "gpu1"}, (), "fill in ssh_user"),
        ({"user": "ana"}, (), "fill in head_ip"),
        ({"head": "gpu1:2222", "user": "ana"}, (), "Set an SSH port in ~/.ssh/config"),
        ({}, ("--address", "head:99999"), "is not HOST:PORT"),
        ({}, ("--address", "auto"), "no Ray cluster was started"),
        ({"workers": ["gpu2"], "user": "ana"}, (), "fill in head_ip"),
        ({"head": "-oProxyCommand=true", "user": "ana"}, (), "head_ip must be a plain name"),
        ({}, ("--cluster", "cluster.yaml"), "fill in head_ip"),
        ({}, ("--cluster", "missing.yaml"), "does not exist"),
        ({}, ("--cluster", ROOT / "cluster/kuberay.yaml"), "Use --address"),
        ({}, ("--address", "ray://head:10001"), "is not HOST:PORT"),
        ({}, ("--address", "auto", "--local"), "not allowed with"),
        ({}, ("--gpus-per-trial", 2), "one GPU"),
    ],
)
def test_invalid_target_fails_instead_of_running_locally(
    file_fields, options, expected_message, run_cli_expecting_error
):
    write_cluster_file(**file_fields)
    assert expected_message in run_cli_expecting_error("uarn", *options)
    assert not Path("studies").exists()


def test_cluster_file_without_a_provider_is_rejected(run_cli_expecting_error):
    Path("cluster.yaml").write_text(Path("cluster.yaml").read_text().replace("provider:", "p:"))
    assert "has no 'provider'" in run_cli_expecting_error("uarn")


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_error_for_a_closed_port_names_the_remedies(scheme, run_cli_expecting_error):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{unlistening_socket.getsockname()[1]}"
        error = run_cli_expecting_error("uarn", "--address", address)
    assert "refused" in error
    assert "ray up" in error
    assert "--local" in error
