"""Driver throughput with many slots and many trials, for docs/clusters.md. The trials only sleep.

python benchmarks/scale.py [--trials 5000] [--slots 64] [--seconds 30]

Everything else is the real command on a Ray cluster of logical CPUs: the sampler, the pruner, the
run store and the tables.
"""

import argparse
import contextlib
import math
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from trainables.config import EVALUATION_COUNT, EvaluationResult
from tuner import cli
from tuner.execution.ray_runtime import start_local_ray
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import Run

EXTRA_METRIC_COUNT = 10  # as many as UARN reports
INTERVAL_COUNT = 5

# The wall time, the driver's CPU time, and the total time that trials have slept, in seconds.
Sample = tuple[float, float, float]


def serve_cluster(slots: int) -> None:
    """Start Ray, print its address and token, and keep it running until stdin is closed."""
    with start_local_ray(slots):
        import ray

        print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
        sys.stdin.read()


def create_sleeping_trial(trial_seconds: float) -> type:
    """Return a `Trial` class whose full runs sleep for about `trial_seconds`."""
    from trainables.tune import RESULT_KEY, Trial

    class SleepingTrial(Trial):
        def _iterate_results(self, values: dict) -> Iterator[dict]:
            rng = random.Random(values["seed"])
            interval = trial_seconds * rng.uniform(0.8, 1.2) / EVALUATION_COUNT
            accuracy = 0.95 - 0.05 * math.log10(values["lr"] / 0.03) ** 2 - 0.02 * values["dropout"]
            for count in range(1, EVALUATION_COUNT + 1):
                time.sleep(interval)
                scores = {f"score_{index}": rng.random() for index in range(EXTRA_METRIC_COUNT)}
                scores["val_accuracy"] = accuracy * (1 - 0.3 / count) + rng.gauss(0, 0.01)
                step, seconds = values["steps"] * count // EVALUATION_COUNT, interval * count
                result = EvaluationResult(step, scores, False, seconds, "node", "cpu", "float32", 1)
                yield {RESULT_KEY: result, "done": count == EVALUATION_COUNT}

    return SleepingTrial


def measure_search(trial_count: int, slots: int, trial_seconds: float) -> list[Sample]:
    """Return samples at the command's start, at each trial's end but the last, and at its exit."""
    samples, slept_seconds, record_result = [], 0.0, RunQueue.record_result

    def take_sample() -> Sample:
        return time.monotonic(), time.process_time(), slept_seconds

    def record_and_sample(queue: RunQueue, run: Run, result: EvaluationResult) -> None:
        nonlocal slept_seconds
        slept_seconds += result.seconds - run.seconds
        record_result(queue, run, result)
        if run.has_ended:
            samples.append(take_sample())

    command = [sys.executable, __file__, "--serve", "--slots", str(slots)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head,
        tempfile.TemporaryDirectory(dir=".") as directory,
        Path(directory, "output").open("w") as output,
        contextlib.redirect_stdout(output),
        patch("tuner.execution.tune_backend.Trial", create_sleeping_trial(trial_seconds)),
        patch.object(RunQueue, "record_result", record_and_sample),
    ):
        address, os.environ["RAY_AUTH_TOKEN"] = head.stdout.readline().split()
        os.environ["XDG_CACHE_HOME"] = str(Path(directory).absolute())
        options = ["--trials", str(trial_count), "--confirm", "0", "--out", directory]
        first_sample = take_sample()
        assert cli.main(["uarn", "--address", address, *options]) == 0
        return [first_sample, *samples[:-1], take_sample()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--slots", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=30, help="duration of a full trial")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve_cluster(args.slots)
    samples = measure_search(args.trials, args.slots, args.seconds)

    print("| Trials | Slot utilization | Trials per second | Driver CPU time per trial |")
    print("|---|---|---|---|")
    size = args.trials // INTERVAL_COUNT
    limit = args.trials - args.slots  # after this trial, slots become idle
    intervals = [(index * size, min((index + 1) * size, limit)) for index in range(INTERVAL_COUNT)]
    for first, last in [*intervals, (0, args.trials)]:
        wall, cpu, slept = (
            end - start for start, end in zip(samples[first], samples[last], strict=True)
        )
        print(
            f"| {first} to {last} | {slept / wall / args.slots:.1%} "
            f"| {(last - first) / wall:.1f} | {cpu / (last - first):.3f} s |"
        )
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Peak driver memory: {peak_gib:.2f} GiB")


if __name__ == "__main__":
    main()
