"""Measure the figures for image files in docs/speed.md, on an otherwise idle machine.

python benchmarks/images.py --data DIR [BENCHMARK ...]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from run import CLI_COMMAND, measure_peak_memory, print_row, run_stock, time_command

from trainables.config import Config
from trainables.data import loading
from trainables.data.files import file_sets
from trainables.data.tasks import CUSTOM_TASK, TASKS, DataPaths
from trainables.training.trainer import Trainer

TASK = "office31:amazon-webcam"
BATCH_SIZE, WARMUP_STEPS, TIMED_STEPS = 32, 3, 4


def measure_step_time(overrides: dict, data_paths: DataPaths) -> tuple[float, float, float]:
    """Return the seconds per training step, per batch, and per batch with `augment=1`."""
    config = Config.parse(overrides | {"task": TASK, "batch_size": BATCH_SIZE})
    splits = loading.load_splits(TASK, data_paths, config.build_settings().resize_size)
    trainer = Trainer(config, splits)
    trainer.train_until(WARMUP_STEPS)
    start = time.perf_counter()
    trainer.train_until(WARMUP_STEPS + TIMED_STEPS)
    times = [(time.perf_counter() - start) / TIMED_STEPS]
    for augment in (0, 1):
        trainer = Trainer(Config.parse(config.to_flat_dict() | {"augment": augment}), splits)
        trainer.prepare_step(0)
        trainer.get_batch()
        start = time.perf_counter()
        for _ in range(10):
            trainer.prepare_step(0)
            trainer.get_batch()
        times.append((time.perf_counter() - start) / 10)
    return tuple(times)


def measure_steps(data_directory: Path, temporary_directory: Path) -> None:
    data_paths, threads = DataPaths(str(data_directory)), torch.get_num_threads()
    files = file_sets.collect_file_sets(TASKS[TASK], data_paths).files
    domain_options = ("--source", files["source"].origin, "--target", files["target"].origin)
    for backbone in ("resnet18", "resnet50"):
        for method, cases in {"uarn": [{}], "htan": [{"games": "joint"}, {}]}.items():
            options = ("--backbone", backbone, "--batch", BATCH_SIZE, "--threads", threads)
            result = run_stock(
                data_directory, "train", method, *domain_options, *options, "--steps", 10
            )
            stock_time = 1 / result["steps_per_s"]
            for case in cases:
                # Like the stock script, each case runs in a new process, with an unused heap.
                with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
                    overrides = {"method": method, "backbone": backbone} | case
                    step_time, batch_time, augmented_time = pool.apply(
                        measure_step_time, (overrides, data_paths)
                    )
                augmented_fraction = augmented_time / (step_time + augmented_time - batch_time)
                print_row(
                    " ".join([backbone, method, *case.values()]),
                    f"{step_time:.2f} s, stock {stock_time:.2f} s: "
                    f"{stock_time / step_time:.2f}x; input {batch_time / step_time:.1%}, "
                    f"{augmented_fraction:.1%} with augment",
                )


def measure_load_time(task: str, data_paths: DataPaths, resolution: int) -> float:
    """Return the seconds that `load_splits` takes in a new process, including its imports."""
    code = (
        "from trainables.data.loading import *\n"
        f"load_splits({task!r}, {data_paths!r}, {resolution})"
    )
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def measure_cache(data_directory: Path, temporary_directory: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(temporary_directory)
    cold_time, *cached_times = (
        measure_load_time(TASK, DataPaths(str(data_directory)), 256) for _ in range(6)
    )
    print_row(
        "loading amazon and webcam",
        f"{cold_time:.1f} s, cached {statistics.median(cached_times):.2f} s",
    )
    del os.environ["XDG_CACHE_HOME"]


def generate_dataset(directory: Path, image_count: int) -> DataPaths:
    """Write 96x96 color JPEGs: 20% as a source with 100 classes, and 80% as a flat target."""
    rng = np.random.default_rng(image_count)
    for index in range(image_count):
        path = directory / (f"b/{index}.jpg" if index % 5 else f"a/class {index % 500}/{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
        coarse.resize((96, 96)).save(path)
    return DataPaths(source=str(directory / "a"), target=str(directory / "b"))


def measure_scale(data_directory: Path, temporary_directory: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(temporary_directory)
    model_options = ("--recipe", "digits", "--set", "image_size=64", "--set", "batch_size=32")
    for image_count in (10_000, 100_000):
        data_paths = generate_dataset(temporary_directory / str(image_count), image_count)
        domain_options = ("--source", data_paths.source, "--target", data_paths.target)
        shared_options = (*domain_options, *model_options)
        cold_time, cached_time = (measure_load_time(CUSTOM_TASK, data_paths, 64) for _ in range(2))
        model = temporary_directory / f"model {image_count}"
        time_command("train", "uarn", *shared_options, "--steps", 9, "--out", model)
        predict_time = time_command(
            "predict", model, data_paths.target, "--out", temporary_directory / "labels.parquet"
        )
        print_row(
            f"{image_count:,} images",
            f"loading {cold_time:.1f} s, cached {cached_time:.1f} s; "
            f"predict on the target {predict_time:.1f} s",
        )
    for trials, workers in ((4, 2), (32, 2), (4, 4)):
        options = ("--steps", 18, "--confirm", 0, "--trials", trials, "--workers", workers)
        study_directory = temporary_directory / f"{trials} {workers}"
        command = [*CLI_COMMAND, "uarn", *shared_options, *options, "--out", study_directory]
        # Pss_Anon excludes the memory-mapped cache, which the kernel can evict.
        peak_gib = measure_peak_memory(command, "Pss_Anon")
        print_row(f"{trials} trials, {workers} concurrent", f"{peak_gib:.2f} GiB")
    del os.environ["XDG_CACHE_HOME"]


BENCHMARKS = {"steps": measure_steps, "cache": measure_cache, "scale": measure_scale}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=", ".join(BENCHMARKS))
    parser.add_argument(
        "--data", type=Path, required=True, help="the directory that contains Office-31"
    )
    args = parser.parse_args()
    for benchmark in [BENCHMARKS[name] for name in args.benchmarks or BENCHMARKS]:
        with tempfile.TemporaryDirectory() as directory_name:
            benchmark(args.data.absolute(), Path(directory_name))
