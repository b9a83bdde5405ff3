"""Measure the figures of docs/speed.md against benchmarks/stock.py, on an otherwise idle machine.

python benchmarks/run.py [--data DIR] [BENCHMARK ...]
"""

import argparse
import contextlib
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
import torch
from scipy.stats import ttest_1samp

import tuner
from trainables.config import Config, RunOptions
from trainables.data import loading
from trainables.data.tasks import DataPaths
from trainables.training.loop import train
from trainables.training.trainer import Trainer

ROOT = Path(__file__).resolve().parents[1]
CLI_COMMAND = [sys.executable, ROOT / "tuner" / "run.py"]
TASK = "usps-mnist"
REPEAT_COUNT = 3
WARMUP_STEPS, TOTAL_STEPS = 50, 250
os.environ["RAY_ADDRESS"] = "local"  # ignore any filled-in cluster.yaml


def print_row(label: str, result: str) -> None:
    """Print a row of a Markdown table."""
    print(f"| {label} | {result} |", flush=True)


def run_stock(data_directory: Path, *arguments: object) -> dict:
    """Run the baseline script, and return its JSON result."""
    command = [sys.executable, ROOT / "benchmarks/stock.py", *arguments, "--root", data_directory]
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def time_command(*arguments: object) -> float:
    """Run the command line, and return its wall time in seconds."""
    start = time.perf_counter()
    process = subprocess.run(
        list(map(str, [*CLI_COMMAND, *arguments])), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return time.perf_counter() - start


def measure_peak_memory(command: list, field: str = "Pss") -> float:
    """Return the peak GiB of `command` and its descendants, counting shared pages once."""
    process, peak_kib = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            pids = [process.pid, *(child.pid for child in process.children(recursive=True))]
            text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
            peak_kib = max(peak_kib, sum(map(int, re.findall(rf"^{field}: +(\d+) kB", text, re.M))))
        time.sleep(2)
    assert process.returncode == 0
    return peak_kib / 2**20


def measure_steps(data_directory: Path, temporary_directory: Path) -> None:
    """Steps per second. The programs alternate, so that varying machine load affects both."""
    torch.set_num_threads(1)
    splits = loading.load_splits(TASK, DataPaths(str(data_directory)))
    variants = {
        "uarn": [{}, {"augment": 1}, {"precision": "float32"}],
        "htan": [{"games": "joint"}, {"games": "triple"}],
    }
    for method, cases in variants.items():
        stock_rates, rates_by_case = [], [[] for _ in cases]
        for _ in range(REPEAT_COUNT):
            result = run_stock(
                data_directory, "train", method, "--steps", TOTAL_STEPS, "--threads", 1
            )
            stock_rates.append(result["steps_per_s"])
            for rates, case in zip(rates_by_case, cases, strict=True):
                values = {"method": method, "task": TASK, "steps": TOTAL_STEPS, "lr": 0.01} | case
                trainer = Trainer(Config.parse(values), splits)
                trainer.train_until(WARMUP_STEPS)
                start = time.perf_counter()
                trainer.train_until(TOTAL_STEPS)
                rates.append((TOTAL_STEPS - WARMUP_STEPS) / (time.perf_counter() - start))
        stock_rate = statistics.median(stock_rates)
        for rate, case in zip(map(statistics.median, rates_by_case), cases, strict=True):
            print_row(
                " ".join([method, *(f"{name}={value}" for name, value in case.items())]),
                f"{rate:.1f} steps/s, stock {stock_rate:.1f}: {rate / stock_rate:.2f}x",
            )


def measure_search(data_directory: Path, temporary_directory: Path) -> None:
    """Wall time until a complete trial reaches the final score of the stock search."""
    gpu_fraction = 0.25 if torch.cuda.is_available() else 0  # what the allocator chooses for LeNet
    for seed in range(REPEAT_COUNT):
        options = ("--trials", 16, "--steps", 900, "--seed", seed)
        result = run_stock(
            data_directory, "search", "uarn", *options, "--gpus-per-trial", gpu_fraction
        )
        stock_score, stock_seconds = result["best_accuracy"], result["wall_s"]
        study_directory, start = temporary_directory / str(seed), time.time()
        options += ("--task", TASK, "--data", data_directory, "--confirm", 0)
        total_seconds = time_command("uarn", *options, "--out", study_directory)
        trials = pd.read_parquet(study_directory / "trials.parquet")
        complete = trials[trials["state"] == "complete"]
        end_times = complete["ended_at"][complete["objective"] >= stock_score]
        seconds = end_times.min().timestamp() - start if len(end_times) else float("inf")
        rate = trials["steps"].sum() / total_seconds
        stock_rate = result["steps_trained"] / stock_seconds
        print_row(
            f"seed {seed}",
            f"stock reaches {stock_score:.1%} in {stock_seconds:.0f} s, and uda-tuner in "
            f"{seconds:.0f} s: {stock_seconds / seconds:.1f}x. uda-tuner ends at "
            f"{complete['objective'].max():.1%} in {total_seconds:.0f} s, with "
            f"{rate / stock_rate:.2f}x the steps per second",
        )


def measure_trial_overhead(data_directory: Path, temporary_directory: Path) -> None:
    """The slope of wall time over the trial count, with trials of 9 steps."""

    def time_search(trial_count: int) -> float:
        options = ("--task", TASK, "--data", data_directory, "--steps", 9, "--confirm", 0)
        study_directory = temporary_directory / str(trial_count)
        return time_command("uarn", *options, "--trials", trial_count, "--out", study_directory)

    def time_stock_search(trial_count: int) -> float:
        options = ("--steps", 9, "--trials", trial_count)
        return run_stock(data_directory, "search", "uarn", *options)["wall_s"]

    slope = (time_search(216) - time_search(16)) / 200
    stock_slope = (time_stock_search(24) - time_stock_search(8)) / 16
    print_row("one more trial of 9 steps", f"{slope:.2f} s of wall time, stock {stock_slope:.2f} s")
    trials = pd.read_parquet(temporary_directory / "216/trials.parquet")
    overhead = slope * psutil.cpu_count() - trials["seconds"][16:].mean()
    print_row("overhead per trial", f"{overhead:.2f} s of one slot")


def measure_command_overhead(data_directory: Path, temporary_directory: Path) -> None:
    """Each command that trains, with runs of 9 steps, at its default size and at ten times that."""
    for scale in (1, 10):
        study_directory, seed_count = temporary_directory / f"study-{scale}", 3 * scale
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            tuner.search("uarn", steps=9, trials=24 * scale, out=study_directory)
        print_row(f"tuner.search, {24 * scale} trials", f"{time.perf_counter() - start:.0f} s")
        train_options = ("--out", temporary_directory / f"model-{scale}")
        for command, *options in (("sweep", "tau"), ("ablate",), ("train", *train_options)):
            seconds = time_command(command, study_directory, *options, "--seeds", seed_count)
            print_row(f"{command}, {seed_count} seeds", f"{seconds:.0f} s")
    seconds = time_command("train", study_directory, "--out", temporary_directory / "model")
    print_row("train, one seed", f"{seconds:.0f} s")


def measure_default_search(data_directory: Path, temporary_directory: Path) -> None:
    """The time, memory and accuracy of `uarn` with no options."""
    study_directory, start = temporary_directory / "uarn-demo", time.perf_counter()
    peak_gib = measure_peak_memory([*CLI_COMMAND, "uarn", "--out", study_directory])
    print_row("uarn with no options", f"{time.perf_counter() - start:.0f} s, {peak_gib:.2f} GiB")
    subprocess.run([*CLI_COMMAND, "status", study_directory], check=True)
    trials = pd.read_parquet(study_directory / "trials.parquet")
    best_trial = trials["parent"][trials["phase"] == "baseline"].iloc[0]
    means = trials.groupby(["phase", "parent"])["test_accuracy"].mean()
    model_directory = temporary_directory / "source-only"
    time_command("train", "source-only", "--seeds", 3, "--out", model_directory)
    metrics = json.loads((model_directory / "metrics.json").read_text())
    print_row(
        "its test accuracy",
        f"tuned {means['confirm', best_trial]:.1%}, paper's {means['confirm', 0]:.1%}, source-only "
        f"{means['baseline', best_trial]:.1%} with the best config's recipe and "
        f"{metrics['test_accuracy']:.1%} with its defaults",
    )


def measure_precision(data_directory: Path, temporary_directory: Path) -> None:
    """Validation accuracy by precision, paired by seed. The test set must not choose a default."""
    splits = loading.load_splits(TASK, DataPaths(str(data_directory)))
    for method in ("uarn", "htan"):
        values = {"method": method, "task": TASK, "steps": 900, "lr": 0.03, "augment": 0.5}
        scores = pd.DataFrame()
        for seed in range(6):
            for dtype in ("bfloat16", "float32"):
                config = Config.parse(values | {"seed": seed, "precision": dtype})
                *_, result = train(config, splits, RunOptions(threads=psutil.cpu_count()))
                scores.loc[seed, dtype] = 100 * result.scores["val_accuracy"]
        differences = scores["bfloat16"] - scores["float32"]
        low, high = ttest_1samp(differences, 0).confidence_interval()
        summary = ", ".join(
            f"{dtype} {column.mean():.2f} ± {column.std():.2f}" for dtype, column in scores.items()
        )
        print_row(
            f"{method} accuracy",
            f"{summary}; difference {differences.mean():+.2f} [{low:+.2f}, {high:+.2f}]",
        )


BENCHMARKS = {
    "steps": measure_steps,
    "search": measure_search,
    "trial": measure_trial_overhead,
    "overhead": measure_command_overhead,
    "default": measure_default_search,
    "precision": measure_precision,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    parser.add_argument("--data", help="the directory of MNIST and USPS, which are downloaded")
    args = parser.parse_args()
    data_path = DataPaths(args.data).get_data_directory().absolute()
    loading.load_splits("mnist-usps", DataPaths(str(data_path)))  # stock.py downloads nothing
    for benchmark in [BENCHMARKS[name] for name in args.benchmarks or BENCHMARKS]:
        with tempfile.TemporaryDirectory() as directory_name:
            benchmark(data_path, Path(directory_name))
