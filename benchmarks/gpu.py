"""Compare CUDA graph training with eager steps and with the baseline stock.py, without Ray.

PYTHONPATH=. python benchmarks/gpu.py --data DIR [check] [one] [shared] [resnets]

DIR contains MNIST and USPS, and Office-31 for `resnets`. `--dry-run` tests this script on a CPU.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from trainables.config import Config
from trainables.data import loading
from trainables.data.files import file_sets
from trainables.data.tasks import TASKS, DataPaths
from trainables.training import acceleration
from trainables.training.context import WorkerContext
from trainables.training.cuda_graph import CudaGraphTrainer
from trainables.training.trainer import Trainer

DIGITS, PHOTOS = {"task": "usps-mnist", "lr": 0.01}, {"task": "office31:amazon-webcam"}
METHODS = ({"method": "uarn"}, {"method": "htan", "games": "joint"})  # as in stock.py


def create_trainer(values: dict, context: WorkerContext) -> Trainer:
    config = Config.parse(values)
    data = loading.load_splits(
        config.task, DataPaths(args.data), config.build_settings().resize_size
    )
    return acceleration.create_trainer(
        config, data, torch.device("cpu" if args.dry_run else "cuda"), context
    )


def time_training(values: dict) -> dict:
    """Measure steps per second after a warm-up of 20% of the steps, as stock.py does."""
    acceleration.MIN_SECONDS_TO_COMPILE = 0 if values.pop("compiled", False) else float("inf")
    trainer = create_trainer(values, WorkerContext())
    assert not trainer.warning, trainer.warning
    if not acceleration.MIN_SECONDS_TO_COMPILE and not trainer.method.network.compiled_backbone:
        print("torch.compile gave no speedup, so the next row does not use it.", file=sys.stderr)
    trainer.train_until(warmup_steps := values["steps"] // 5)
    start = time.perf_counter()
    trainer.train_until(values["steps"])
    return {"steps_per_s": (values["steps"] - warmup_steps) / (time.perf_counter() - start)}


def run_concurrently(command: Sequence[object], process_count: int) -> float:
    """Return the total steps per second of `process_count` concurrent processes."""
    arguments = [sys.executable, *map(str, command)]
    processes = [subprocess.Popen(arguments, stdout=subprocess.PIPE) for _ in range(process_count)]
    lines = [process.communicate()[0].splitlines()[-1] for process in processes]
    return sum(json.loads(line)["steps_per_s"] for line in lines)


def measure_throughput(values: dict, steps: int, process_count: int = 1) -> float:
    values = json.dumps(values | {"steps": 5 if args.dry_run else steps})
    dry_run = ["--dry-run"] * args.dry_run
    return run_concurrently(
        [__file__, "--data", args.data, "--time", values, *dry_run], process_count
    )


def measure_baseline(values: dict, steps: int, *options: object, process_count: int = 1) -> float:
    command = [Path(__file__).with_name("stock.py"), "train", values["method"], "--root", args.data]
    return run_concurrently(
        [*command, "--steps", 5 if args.dry_run else steps, *options], process_count
    )


def print_comparison(label: str, rate: float, baseline_rate: float) -> None:
    print(
        f"{label}: {rate:.1f} steps/s, stock {baseline_rate:.1f}: {rate / baseline_rate:.1f}x",
        flush=True,
    )


def check_accuracy() -> None:
    """Compare full runs, not only two steps. Every second run reuses the previous graph."""
    contexts = {"auto": WorkerContext(), "eager": WorkerContext()}
    for method in (*METHODS, {"method": "htan"}, {"method": "dann", "backbone": "lenet-bn"}):
        for overrides in (
            {"augment": 0.3},
            {"augment": 0.6, "lr": 0.02, "dropout": 0.2, "seed": 1},
        ):
            values, scores = DIGITS | method | overrides | {"steps": 5 if args.dry_run else 900}, []
            for engine in ("auto", "eager"):
                trainer = create_trainer(values | {"engine": engine}, contexts[engine])
                is_graphed = isinstance(trainer, CudaGraphTrainer)
                assert args.dry_run or is_graphed == (engine == "auto"), trainer.warning
                trainer.train_until(values["steps"])
                scores.append(trainer.evaluate(include_label_free=False).scores["val_accuracy"])
                contexts[engine].idle_trainer = trainer if is_graphed else None
            print(values, "graph {:.1%}, eager {:.1%}".format(*scores), flush=True)
            assert abs(scores[0] - scores[1]) < 0.05  # seeds differ by up to three points


def benchmark_single_run() -> None:
    for method in METHODS:
        baseline_rate = max(
            measure_baseline(method, 400, "--workers", workers) for workers in (0, 4)
        )
        for engine, steps in (("auto", 3000), ("eager", 500)):
            rate = measure_throughput(DIGITS | method | {"engine": engine}, steps)
            print_comparison(f"{method['method']}, engine={engine}", rate, baseline_rate)


def benchmark_concurrent_runs() -> None:
    """Measure concurrent runs on one GPU, to choose `RUNS_PER_GPU_CHOICES`."""
    for process_count in (2,) if args.dry_run else (4, 16):
        # Long enough that the staggered process starts are negligible.
        rate = measure_throughput(DIGITS | METHODS[0], 24_000 // process_count, process_count)
        print_comparison(
            f"{process_count} concurrent runs",
            rate,
            measure_baseline(METHODS[0], 800, "--threads", 1, process_count=process_count),
        )


def benchmark_resnets() -> None:
    files = file_sets.collect_file_sets(TASKS[PHOTOS["task"]], DataPaths(args.data)).files
    batch_size, workers = (2, 0) if args.dry_run else (32, 8)
    options = ("--source", files["source"].origin, "--target", files["target"].origin)
    options += ("--batch", batch_size, "--workers", workers)
    for backbone in ("resnet18",) if args.dry_run else ("resnet18", "resnet50"):
        for method in METHODS[: 1 if args.dry_run else 2]:
            baseline_rate = measure_baseline(method, 80, "--backbone", backbone, *options)
            values = (
                PHOTOS
                | method
                | {"backbone": backbone, "batch_size": batch_size, "weights": "none"}
            )
            is_slowest = (backbone, method) == ("resnet50", METHODS[0])  # compiling takes minutes
            for compiled in (False, True) if is_slowest else (False,):
                rate = measure_throughput(values | {"compiled": compiled}, 120)
                print_comparison(
                    f"{backbone}, {method['method']}{', compiled' * compiled}", rate, baseline_rate
                )


if __name__ == "__main__":
    benchmarks = {
        "check": check_accuracy,
        "one": benchmark_single_run,
        "shared": benchmark_concurrent_runs,
        "resnets": benchmark_resnets,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=", ".join(benchmarks))
    parser.add_argument("--data", required=True, type=lambda path: str(Path(path).absolute()))
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--time", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.time:
        print(json.dumps(time_training(args.time)))
    elif args.dry_run or torch.cuda.is_available():
        print("a CPU" if args.dry_run else torch.cuda.get_device_name(), torch.__version__)
        for name in args.benchmarks or benchmarks:
            benchmarks[name]()
    else:
        sys.exit("torch finds no GPU.")
