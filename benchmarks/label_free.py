"""Run label-free searches on hard and imbalanced digit shifts: the table of docs/label-free.md.

python benchmarks/label_free.py OUTPUT_DIRECTORY --data DIR [--shifts NAME ...] [-- OPTION ...]

Each shift is written as image files, and searched by the real command with an unlabeled target.
OPTIONs go to that command. A second call resumes the studies and prints their rows again.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from shifts import SHIFTS, build_shift

RUN = [sys.executable, str(Path(__file__).parents[1] / "tuner/run.py")]


def write_images(directory: Path, images: np.ndarray, labels: np.ndarray | None = None) -> None:
    for index, image in enumerate(images):
        path = directory / ("" if labels is None else str(labels[index])) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(path, compress_level=1)


def run_search(name: str, args: argparse.Namespace) -> str:
    """Search on one shift, and return its row of the table."""
    directory = args.output_directory / re.sub(r"\W+", "-", name)
    study = directory / f"{args.method}-{args.seed}"
    if not (directory / "test").exists():
        data = build_shift(name, args.data)
        write_images(directory / "source", data.source.images, data.source.labels)
        write_images(directory / "target", data.target)
        write_images(directory / "test", data.test.images, data.test.labels)
    command = [*RUN, args.method, f"--out={study}", f"--seed={args.seed}", "--local"]
    command += [f"--{split}={directory / split}" for split in ("source", "target", "test")]
    with study.with_suffix(".log").open("w") as log:
        subprocess.run([*command, *args.options], stdout=log, check=True)
    verdict = pd.read_parquet(study / "verdict.parquet").set_index("config")
    winner, baseline = verdict.iloc[0], verdict.loc["source-only"]
    adapted = verdict.drop("source-only").iloc[0]
    difference = "source-only won"
    if winner.name != "source-only":
        difference = "{:+.1f} [{:+.1f}, {:+.1f}]".format(
            *100 * baseline[["lead", "lead_low", "lead_high"]]
        )
    accuracies = (f"{100 * row['mean']:.1f}" for row in (winner, adapted, baseline))
    return f"| {' | '.join([name, args.method, *accuracies, difference])} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("options", nargs="*", metavar="OPTION")
    parser.add_argument("--data", type=Path, required=True, help="directory with MNIST and USPS")
    parser.add_argument("--shifts", nargs="+", choices=SHIFTS, default=SHIFTS, metavar="NAME")
    parser.add_argument("--method", default="uarn")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    print("| Shift | Method | Winner | Best adapted | Source-only | Winner minus source-only |")
    for shift_name in arguments.shifts:
        print(run_search(shift_name, arguments), flush=True)
