"""Commands on the local copy of a study whose cluster cannot be reached."""

from pathlib import Path

from support.simulation import create_search_queue, create_spec, simulate_runs

from tuner.remote.client import ClusterUnreachableError, HeadClient
from tuner.storage.remote_job import ClusterEndpoint, RemoteJobRecord
from tuner.storage.run_store import RunStore


def test_study_on_an_unreachable_cluster_is_released_only_by_stop_force(
    run_cli, run_cli_expecting_error, monkeypatch, tmp_path
):
    def raise_unreachable(*_, **__):
        raise ClusterUnreachableError("no route")

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(HeadClient, "send_request", raise_unreachable)
    (directory := Path("study")).mkdir()
    (directory / "study.yaml").write_text(create_spec().dump())
    with RunStore(directory / "study.db", write=True) as store:
        simulate_runs(create_search_queue(create_spec(), store))
    endpoint = ClusterEndpoint("remote.yaml", host="gpu1")
    RemoteJobRecord("0" * 32, endpoint, "head", "command", "digest").save(directory)
    assert "gpu1" not in (directory / "cluster.json").read_text()

    status = run_cli("status", "study")
    assert "cannot be reached (no route)" in status
    assert "20 of 20 ended" in status
    search = ("uarn", "--steps", 9, "--first-rung", 2, "--out", "study", "--local")
    for command in (search, ("stop", "study")):
        assert "stop study --force" in run_cli_expecting_error(*command)
    assert (directory / "cluster.json").exists()

    assert "cannot be reached" in run_cli("stop", "study", "--force")
    assert not (directory / "cluster.json").exists()
    assert "finished" in run_cli("status", "study")
    assert "not running" in run_cli("stop", "study")
