"""The command line in a subprocess, with a local Ray."""

import ipaddress
import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file
from support.cli import PROGRAM_DIRECTORY, RUN, run_program, start_cli, wait_for_exit, wait_until
from support.images import create_domain
from support.jobs import read_log

import tuner
from tuner.execution.ray_runtime import MAX_TEMP_ROOT_BYTES
from tuner.storage.run_store import RunStore

pytestmark = pytest.mark.ray

ONE_WORKER = ("--set", "batch_size=16", "--workers", 1)  # each worker takes seconds to start
TWO_WORKERS = ("--set", "batch_size=16", "--workers", 2)


class FinishedSearch(NamedTuple):
    directory: Path
    home: Path
    stdout: str
    stderr: str


def load_runs(study_directory):
    with RunStore(Path(study_directory, "study.db")) as store:
        return store.load_runs()


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_processes(processes):
    wait_until(lambda: not any(map(is_alive, processes)), seconds=30)


@pytest.fixture(scope="module")
def finished_search(tmp_path_factory):
    directory, home = tmp_path_factory.mktemp("study"), tmp_path_factory.mktemp("home")
    options = ("--trials", 10, "--steps", 45, "--confirm", 1, "--out", directory, *TWO_WORKERS)
    environment = {"HOME": str(home), "RAY_ADDRESS": "127.0.0.1:9"}  # --local overrides it
    process = start_cli("uarn", "--local", *options, env=environment)
    return FinishedSearch(directory, home, *wait_for_exit(process))


def test_search_writes_consistent_tables(finished_search):
    directory = finished_search.directory
    trials, curves = (
        pd.read_parquet(directory / f"{name}.parquet") for name in ("trials", "curves")
    )
    assert trials["phase"].value_counts().to_dict() == {"search": 10, "confirm": 6, "baseline": 3}
    assert set(trials["state"]) == {"complete", "pruned"}
    assert (trials["test_accuracy"].isna() == (trials["phase"] == "search")).all()
    last_rows = curves.groupby("trial").tail(1)
    assert last_rows["objective"].tolist() == trials["val_accuracy"].tolist()
    assert last_rows["step"].tolist() == trials["steps"].tolist()
    assert {"loss_ac", "loss_as", "mask_rate", "purity", "source_accuracy"} <= set(curves.columns)
    sensitivity = pd.read_parquet(directory / "sensitivity.parquet")
    assert sensitivity["parameter"].nunique() == 11
    assert sensitivity["mean"].between(sensitivity["low"], sensitivity["high"]).all()
    means = trials[trials["phase"] == "confirm"].groupby("parent")["objective"].mean()
    best = yaml.safe_load((directory / "best.yaml").read_text())
    assert best["settings"]["lr"] == trials["lr"][means.idxmax()]


def test_search_prints_no_library_output_and_writes_no_ray_files_to_home(finished_search):
    _, home, stdout, stderr = finished_search
    assert stderr == ""
    assert "\x1b" not in stdout
    assert not re.search(r"\b(ray|pid|info|warning)\b", stdout, re.IGNORECASE)
    assert len(re.findall(r"^trial \d+", stdout, re.MULTILINE)) == 19
    assert "paper's settings" in stdout
    assert not list(home.glob("*ray*"))


def test_search_writes_the_drivers_log(finished_search):
    log = read_log(finished_search.directory, "driver")
    assert re.search(r"Command: .* uarn --local --trials 10", log)
    assert len(re.findall(r"Trial \d+ \(\w+\) is (complete|pruned) at step", log)) == 19
    assert re.search(r"INFO ray\.\S+: Started a local Ray instance", log)
    assert not list(finished_search.directory.glob("logs/trial-*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only CPU training is deterministic")
def test_train_reproduces_the_curve_of_a_reused_worker(finished_search, run_cli):
    run = [run for run in load_runs(finished_search.directory) if run.phase == "confirm"][-1]
    config = vars(run.config)
    Path("config.yaml").write_text(yaml.safe_dump(config))
    run_cli("train", "config.yaml", "--threads", 1, "--out", "model")
    curves = pd.read_parquet(finished_search.directory / "curves.parquet")
    expected = curves[curves["trial"] == run.trial]
    actual = pd.read_parquet("model/curves.parquet").drop(columns="trial")
    assert actual.equals(expected[actual.columns].reset_index(drop=True))
    assert json.loads(Path("model/metrics.json").read_text())["test_accuracy"] == run.test_accuracy


def test_sweep_api_measures_a_curve(finished_search, capsys):
    study = tuner.load(shutil.copytree(finished_search.directory, "s"))
    study = tuner.sweep(study, "tau", values=[0, 1], seeds=2, workers=1)
    assert "that is 6 runs of 45 steps.\nEstimated time" in capsys.readouterr().out
    assert study.curve("tau", "measured", "mask_rate")["mean"].iloc[[0, -1]].tolist() == [1, 0]
    assert set(study.curve("tau")["kind"]) == {"measured"}
    assert Path("s/figures/threshold.pdf").exists()


def test_label_free_search_on_custom_images_trains_an_accurate_model(
    run_cli, run_cli_expecting_error
):
    create_domain("a", 60)
    labels = dict(create_domain("b", 20, flat=True, shade=150))
    images = ("--source", "a", "--target", "b")
    search = ("uarn", *images, "--steps", 90, "--set", "augment=0", *ONE_WORKER)
    stdout, stderr = wait_for_exit(start_cli(*search, "--trials", 3, "--confirm", 1))
    assert stderr == ""
    assert "Recipe digits, chosen for these images and this machine" in stdout
    assert "its accuracy is unknown" in stdout
    curves = pd.read_parquet("studies/uarn-a-b/curves.parquet")
    assert curves["objective"].dropna().between(0, 1).all()
    assert curves["objective"].equals(curves["label_free"])
    spec = yaml.safe_load(Path("studies/uarn-a-b/study.yaml").read_text())
    assert 0.5 < spec["reference_diversity"] <= 1  # the target's three classes are balanced
    resumed = run_cli(*search)
    assert "Resuming: 12 runs had ended" in resumed
    assert "Training a source-only model" in stdout
    assert "Training a source-only model" not in resumed
    os.chdir("studies")
    run_cli("train", "uarn-a-b/best.yaml", "--out", "m")
    os.chdir("..")
    run_cli("predict", "studies/m", "b", "--out", "predictions.csv")
    table = pd.read_csv("predictions.csv")
    assert (table["label"] == table["path"].map(labels)).mean() > 0.8
    Path("b/000.png").unlink()
    assert "had 60 images, now 59" in run_cli_expecting_error(*search)


def test_workers_find_weights_cached_in_the_users_home(tmp_path):
    cache = tmp_path / "home/.cache/huggingface/hub/models--timm--test_resnet.r160_in1k"
    for name in ("refs", "snapshots/abc"):
        (cache / name).mkdir(parents=True)
    (cache / "refs/main").write_text("abc")
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, cache / "snapshots/abc/model.safetensors")
    create_domain("a"), create_domain("b", flat=True), create_domain("v", 2)
    images = ("--source", "a", "--target", "b", "--val", "v", "--set", "backbone=test_resnet")
    env_command = ("env", "-u", "HF_HOME", "-u", "HF_HUB_CACHE", "-u", "XDG_CACHE_HOME")
    env = {"HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    search = start_cli(
        "htan", *images, "--steps", 2, "--trials", 1, *ONE_WORKER, env=env, before=env_command
    )
    stdout, _ = wait_for_exit(search)
    assert re.search(r"Validation accuracy on \d images", stdout)
    assert "its validation accuracy is optimistic" in stdout
    assert "failed" not in stdout


def test_train_selects_the_seed_with_the_best_validation_accuracy():
    wait_for_exit(
        start_cli("train", "htan", "--steps", 20, "--seeds", 3, "--out", "m", *TWO_WORKERS)
    )
    metrics = json.loads(Path("m/metrics.json").read_text())
    seeds = pd.DataFrame(metrics["seeds"]).set_index("seed")
    assert seeds.index.tolist() == [0, 1, 2]
    assert metrics["test_accuracy"] == pytest.approx(seeds["test_accuracy"].mean())
    best = Path(f"m/seeds/{seeds['val_accuracy'].idxmax()}.safetensors")
    assert Path("m/model.safetensors").read_bytes() == best.read_bytes()


def test_study_resumes_after_sigint_sigterm_and_sigkill(run_cli):
    options = ("dann", "--steps", 90, "--confirm", 0, "--out", "s", *ONE_WORKER)
    ended_runs = []
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        process = start_cli(*options, "--trials", 500)
        ended_count = len(ended_runs)
        wait_until(lambda count=ended_count: sum(run.has_ended for run in load_runs("s")) > count)
        children = list_descendants(process)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        exit_code = -signal_number if signal_number == signal.SIGKILL else 128 + signal_number
        stdout, stderr = wait_for_exit(process, exit_code)
        wait_for_processes(children)
        runs = load_runs("s")
        assert all(runs[run.trial] == run for run in ended_runs)
        ended_runs = [run for run in runs if run.has_ended]
        assert stderr == ""
        assert signal_number == signal.SIGKILL or "To resume" in stdout
        assert not any(run.error for run in runs if run.state != "diverged")
        assert "running" not in run_cli("status", "s")
    wait_for_exit(start_cli(*options, "--trials", len(runs) + 2))
    trials = pd.read_parquet("s/trials.parquet")
    assert trials["lr"].nunique() == len(trials) == len(runs) + 2
    assert all(load_runs("s")[run.trial] == run for run in ended_runs)
    assert set(trials["state"]) <= {"complete", "pruned", "diverged"}


@pytest.mark.parametrize("sends_sighup", [True, False])
def test_closed_terminal_stops_the_study_cleanly(sends_sighup):
    options = ("dann", "--steps", 45, "--trials", 500, "--out", "s", *ONE_WORKER)
    controller, terminal = pty.openpty()
    process = subprocess.Popen(
        [*RUN, *map(str, options)],
        stdout=terminal,
        stderr=subprocess.PIPE,
        start_new_session=True,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    try:
        while b"Top trials" not in os.read(controller, 2**16):
            pass
        children = list_descendants(process)
        # A shell sends SIGHUP to the job's whole process group when its terminal closes.
        os.close(controller)
        if sends_sighup:  # otherwise, the next write fails first
            os.killpg(process.pid, signal.SIGHUP)
        assert process.communicate(timeout=50)[1] == b""
    finally:
        process.kill()
    assert process.returncode == 128 + signal.SIGHUP
    wait_for_processes(children)
    states = [run.state for run in load_runs("s")]
    assert pd.read_parquet("s/trials.parquet")["state"].tolist() == states
    assert not {"running", "failed"} & set(states)


@pytest.mark.parametrize("directory", ["/tmp/" + "x" * MAX_TEMP_ROOT_BYTES, "/dev/null/missing"])
def test_unusable_ray_tmpdir_is_rejected_by_name(run_cli_expecting_error, monkeypatch, directory):
    monkeypatch.setenv("RAY_TMPDIR", directory)
    message = run_cli_expecting_error("dann", "--steps", 9)
    assert directory in message
    assert "Set RAY_TMPDIR" in message


def test_local_ray_raises_open_file_limit_under_the_longest_linked_tmpdir(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        link = Path(f"{parent}/".ljust(MAX_TEMP_ROOT_BYTES, "x"))
        link.symlink_to(tmp_path)
        output, _ = run_program("open_file_limit.py", env={"RAY_TMPDIR": str(link)})
    assert int(output) >= min(65_535, resource.getrlimit(resource.RLIMIT_NOFILE)[1])


def test_killed_workers_trial_is_retried_and_ray_listens_only_on_loopback():
    process = start_cli(
        "dann", "--steps", 400, "--trials", 2, "--confirm", 0, "--out", "s", *TWO_WORKERS
    )
    wait_until(lambda: any(run.steps for run in load_runs("s")))
    children = list_descendants(process)
    addresses = [
        ipaddress.ip_address(connection.laddr.ip)
        for owner in [psutil.Process(process.pid), *children]
        for connection in owner.net_connections()
        if connection.status == "LISTEN"
    ]
    assert addresses
    assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)
    workers = [
        child for child in children if re.search("ray::(Trial|Resource)", " ".join(child.cmdline()))
    ]
    assert workers
    for worker in workers:
        worker.kill()
    assert any(not run.has_ended for run in load_runs("s"))
    wait_for_exit(process)
    assert not any(map(is_alive, children))
    assert [run.state in ("complete", "pruned") for run in load_runs("s")] == [True, True]
    assert "died" in "".join(path.read_text() for path in Path("s/logs").glob("trial-*.log"))


def test_consecutive_failures_stop_the_study_with_their_error():
    environment = {"PYTHONPATH": str(PROGRAM_DIRECTORY / "broken_torch")}
    process = start_cli("uarn", "--out", "s", *ONE_WORKER, env=environment)
    (line,) = wait_for_exit(process, 1)[1].splitlines()
    assert "ImportError: libtorch.so is missing" in line
    assert 5 <= (pd.read_parquet("s/trials.parquet")["state"] == "failed").sum() < 9
    assert 'broken_torch/torch.py", line' in read_log("s", "trial-0")


def test_time_limit_below_one_run_is_rejected_before_anything_is_written(run_cli_expecting_error):
    error = run_cli_expecting_error("uarn", "--steps", 10**6, "--time", "100s", "--out", "s")
    assert "--time is too short to complete one run" in error
    assert not Path("s").exists()


def test_time_limit_interrupts_a_resumed_run():
    search = ("uarn", "--steps", 10**6, "--out", "s", *ONE_WORKER)
    process = start_cli(*search)
    wait_until(lambda: load_runs("s"))
    process.terminate()
    wait_for_exit(process, 128 + signal.SIGTERM)
    assert "--time ran out" in wait_for_exit(start_cli(*search, "--time", "15s"), 1)[1]
    assert {run.state for run in load_runs("s")} == {"interrupted"}


def test_search_connects_only_to_loopback():
    unshare_command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    has_tools = all(map(shutil.which, ["unshare", "ip", "strace"]))
    if not has_tools or subprocess.run([*unshare_command, "true"], capture_output=True).returncode:
        pytest.skip("needs strace, and permission to create a network namespace")
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "connect,bind,sendto,sendmmsg", "-o", "trace"]
    options = ("--steps", 9, "--trials", 2, "--confirm", 0, *ONE_WORKER)
    wait_for_exit(start_cli("dann", *options, before=[*unshare_command, *trace]))
    calls = Path("trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls


def test_trial_works_in_a_custom_tuner():
    stdout, _ = run_program("custom_tuner.py")
    assert stdout.split() == ["0", "0.01", "18", "model.safetensors"]


def test_measured_runs_share_a_gpu_and_retry_with_more_when_out_of_memory():
    stdout, stderr = run_program("shared_gpu.py")
    assert "restart with more memory" in stdout
    assert stderr == ""
    gpu_fractions = pd.read_parquet("s/curves.parquet")["gpu_fraction"].tolist()
    assert gpu_fractions == [1, 0.25, 0.25, 0.5, *[0.25] * 4]
    assert {run.state for run in load_runs("s")} == {"complete"}
    assert "RuntimeError: CUDA out of memory." in read_log("s", "trial-3")


def test_full_disk_stops_the_study_in_a_resumable_state():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    script = """mkdir disk; mount -t tmpfs -o size=160k none disk; "$@"; code=$?
        cp -r disk/s s; exit $code"""
    options = ("dann", "--steps", 9, "--confirm", 0, *ONE_WORKER)
    mount_command = ("unshare", "--mount", "sh", "-c", script, "-")
    process = start_cli(*options, "--trials", 9000, "--out", "disk/s", before=mount_command)
    (line,) = wait_for_exit(process, 1)[1].splitlines()
    assert "the disk is full under disk/s" in line
    ended_runs = [run for run in load_runs("s") if run.has_ended]
    assert 0 < len(pd.read_parquet("s/trials.parquet")) <= len(load_runs("s"))
    assert not any(run.state == "failed" for run in ended_runs)
    assert not list(Path("s").glob(".*partial"))
    wait_for_exit(start_cli(*options, "--trials", len(load_runs("s")) + 1, "--out", "s"))
    assert all(load_runs("s")[run.trial] == run for run in ended_runs)


def test_run_on_a_cpu_migrates_when_the_first_gpu_joins():
    run_program("late_gpu.py")
    assert Path("started_on_cpu").exists()
    assert [run.state for run in load_runs(".")] == ["complete"] * 2
