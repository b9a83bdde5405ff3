"""The request handler on the head: uploading artifacts, fetching results and releasing jobs."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.images import create_domain, create_image, save_image

from trainables.data import loading
from trainables.data.tasks import CUSTOM_TASK, DataPaths
from tuner.execution import artifacts
from tuner.remote import agent
from tuner.storage import model_directory, study_spec
from tuner.storage.run_store import RunStore


def assert_same_pixels(actual, expected):
    np.testing.assert_array_equal(actual.target, expected.target)
    for split in ("source", "source_validation", "validation", "test"):
        np.testing.assert_array_equal(
            getattr(actual, split).images, getattr(expected, split).images
        )


def test_synced_files_cover_studies_and_models():
    assert set(agent.SYNCED_FILES) == {
        study_spec.SPEC_FILE,
        study_spec.STUDY_DATABASE,
        model_directory.CONFIG_FILE,
        model_directory.METADATA_FILE,
        model_directory.TRAINING_DATABASE,
        f"{model_directory.SEEDS_DIRECTORY}/*.safetensors",
        "logs/*.log",
    }


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(chunk_bytes=st.integers(28 * 28, 20_000), uploaded_fraction=st.floats(0, 1))
def test_resumed_upload_preserves_pixels(chunk_bytes, uploaded_fraction, tmp_path):
    for name, image_count in (("a", 4), ("b", 4), ("private", 3)):
        create_domain(name, image_count)
    save_image("a/down/red.png", create_image(1, "red").convert("RGB").rotate(9, fillcolor="red"))
    # These images share the local cache with the others, and must not be uploaded.
    loading.load_splits(CUSTOM_TASK, DataPaths(source="private", target="b"))
    data = loading.load_splits(CUSTOM_TASK, DataPaths(source="a", target="b"))
    head_cache = tmp_path / f"{chunk_bytes}-{uploaded_fraction}" / "uda-tuner"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(artifacts, "CHUNK_BYTES", chunk_bytes)
        portable_data, (artifact,) = artifacts.create_image_artifacts(data)
        name, size = artifact.name, artifact.size
        assert size == (24 + 3) * 28 * 28  # There are 24 gray images and one with three channels.
        content = b"".join(chunk for _, chunk in artifact.iterate_chunks())
        interrupted_upload = content[: int(uploaded_fraction * (size - 1))]
        agent.write_artifact_chunk({"chunk": interrupted_upload}, head_cache, name, 0, size)
        resume_offset = agent.get_artifact_sizes(head_cache, [name])[name]
        for offset, chunk in artifact.iterate_chunks(resume_offset):
            agent.write_artifact_chunk({"chunk": chunk}, head_cache, name, offset, size)
        patch.setenv("XDG_CACHE_HOME", str(head_cache.parent))
        assert (head_cache / name).read_bytes() == content
        assert_same_pixels(portable_data, data)


def test_artifacts_of_a_built_in_task_preserve_pixels(demo):
    portable_data, image_artifacts = artifacts.create_image_artifacts(demo)
    for artifact in image_artifacts:
        artifacts.cache_artifact(artifact)
    assert_same_pixels(portable_data, demo)


def test_release_job_requires_an_ended_job_and_current_files(tmp_path):
    job_directory = tmp_path / "jobs/job"
    agent.create_job_directory({"out/study.yaml": b"spec"}, job_directory)
    with (
        agent.lock_job_directory(job_directory),
        closing(sqlite3.connect(job_directory / "out/study.db")) as database,
    ):
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1);")
        database.execute("INSERT INTO t VALUES (2)")  # This transaction is open during the poll.
        first_poll = agent.poll_job(job_directory, 0, {})
        versions = first_poll["versions"]
        assert first_poll["is_running"]
        assert not agent.release_job(job_directory, versions)["is_released"]
        database.commit()
    Path("snapshot.db").write_bytes(first_poll["files"]["study.db"])
    with closing(sqlite3.connect("snapshot.db")) as snapshot:
        assert snapshot.execute("SELECT * FROM t").fetchall() == [(1,)]
    assert not agent.release_job(job_directory, versions)["is_released"]
    second_poll = agent.poll_job(job_directory, 0, versions)
    assert list(second_poll["files"]) == ["study.db"]
    assert agent.release_job(job_directory, versions | second_poll["versions"])["is_released"]
    assert not list(job_directory.parent.iterdir())


def test_poll_job_sends_a_database_only_after_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "MAX_RESPONSE_BYTES", 5)
    agent.create_job_directory({}, job_directory := tmp_path / "jobs/job")
    (job_directory / "out/seeds").mkdir()
    for seed in range(3):
        (job_directory / f"out/seeds/{seed}.safetensors").write_bytes(b"weights")
    with RunStore(job_directory / "out/training.db", write=True):
        versions, responses = {}, []
        while not responses or responses[-1]["has_more"]:
            responses.append(agent.poll_job(job_directory, 0, versions))
            versions |= responses[-1]["versions"]
    assert ["training.db" in response["files"] for response in responses] == [False, False, True]
    assert len(versions) == 4
