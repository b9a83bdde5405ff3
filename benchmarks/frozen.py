"""Measure the figures of docs/frozen.md with the real commands, on an otherwise idle machine.

python benchmarks/frozen.py OUTPUT_DIRECTORY --data DIR [BENCHMARK ...] [-- OPTION ...]

DIR contains office31/ and pacs/. OPTIONs go to each search of `uarn`, `htan` and `label-free`. A
second call resumes the studies and prints their rows again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from run import CLI_COMMAND, measure_peak_memory
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from trainables.config import Config
from trainables.data.loading import load_splits
from trainables.data.tasks import CUSTOM_TASK, DataPaths
from trainables.features.extraction import load_run_features

TASKS = (
    *("amazon-webcam", "amazon-dslr", "dslr-amazon", "webcam-amazon", "dslr-webcam", "webcam-dslr"),
    *("photo-sketch", "sketch-photo"),
)


def get_domain_paths(task: str) -> list[str]:
    template = "pacs/{}" if "sketch" in task else "office31/{}/images"
    return [str(args.data / template.format(domain)) for domain in task.split("-")]


def create_command(method: str, task: str, name: str) -> list[str]:
    source, target = get_domain_paths(task)
    study = args.output_directory / f"{name}-{task}"
    return [*CLI_COMMAND, method, f"--source={source}", f"--target={target}", f"--out={study}"]


def measure_command(label: str, command: list[str]) -> None:
    start = time.perf_counter()
    memory = measure_peak_memory(command)
    print(f"{label}: {time.perf_counter() - start:.0f} s, {memory:.2f} GiB", flush=True)


def measure_time() -> None:
    """Time the baseline, UARN with an empty cache, and then HTAN, on amazon to webcam."""
    script = Path(__file__).with_name("linear_probe.py")
    output = subprocess.check_output([sys.executable, script, *get_domain_paths(TASKS[0])])
    print("linear_probe.py:", json.loads(output.splitlines()[-1]), flush=True)
    cache = f"XDG_CACHE_HOME={args.output_directory / 'cache'}"
    for method in ("uarn", "htan"):
        measure_command(method, ["env", cache, *create_command(method, TASKS[0], method)])


def compute_baseline_accuracy(task: str) -> float:
    """Return the test accuracy of linear_probe.py's classifier on the cached features."""
    data = load_splits(CUSTOM_TASK, DataPaths(None, *get_domain_paths(task)), 224)
    features = load_run_features(Config.parse({"method": "dann", "recipe": "frozen"}), data)
    source, test = (
        normalize(np.asarray(features.sets[name]).mean((2, 3), np.float32))
        for name in ("source", "test")
    )
    classifier = LogisticRegression(alpha=1 / 30, max_iter=500).fit(source, data.source.labels)
    return classifier.score(test, data.test.labels)


def measure_accuracy(name: str) -> None:
    method, options = ("uarn", ["--objective=label-free"]) if name == "label-free" else (name, [])
    for task in args.tasks:
        study = args.output_directory / f"{name}-{task}"
        with study.with_suffix(".log").open("w") as log:
            command = [*create_command(method, task, name), *options, *args.options]
            subprocess.run(command, stdout=log, check=True)
        verdict = pd.read_parquet(study / "verdict.parquet")
        cells = [f"{row.config} {100 * row.mean:.1f} {row.verdict}" for row in verdict.itertuples()]
        baseline = f"baseline {100 * compute_baseline_accuracy(task):.1f}"
        print(name, task, *cells, baseline, sep=" | ", flush=True)


def measure_scaling() -> None:
    """Time `train` with an empty cache on generated images, with a small random backbone."""
    rng = np.random.default_rng(0)
    for image_count in (2000, 20_000):
        directory = args.output_directory / f"scale-{image_count}"
        for index in range(image_count):
            subdirectory = f"source/{index % 20}" if index % 2 else "target"
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((64, 64)).save(directory / subdirectory / f"{index}.jpg")
        settings = ("backbone=vit_tiny_patch16_224", "weights=none", "image_size=64")
        command = ["env", f"XDG_CACHE_HOME={directory / 'cache'}", *CLI_COMMAND, "train", "uarn"]
        command += [f"--{name}={directory / name}" for name in ("source", "target", "out")]
        command += ["--recipe=frozen", *(f"--set={setting}" for setting in settings)]
        measure_command(f"{image_count:,} images", command)


if __name__ == "__main__":
    names = ("time", "uarn", "htan", "label-free", "scale")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=lambda path: Path(path).absolute())
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=", ".join(names))
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, metavar="TASK")
    args = parser.parse_intermixed_args()
    args.options = [argument for argument in args.benchmarks if argument.startswith("-")]
    args.output_directory.mkdir(parents=True, exist_ok=True)
    os.environ["RAY_ADDRESS"] = "local"
    for benchmark in [name for name in args.benchmarks if name in names] or names:
        if function := {"time": measure_time, "scale": measure_scaling}.get(benchmark):
            function()
        else:
            measure_accuracy(benchmark)
