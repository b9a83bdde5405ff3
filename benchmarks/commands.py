"""Time each command and Python call that reads a study, on simulated studies of several sizes.

PYTHONPATH=tests python benchmarks/commands.py [TRIALS ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from support.simulation import create_spec, create_stored_study, score_by_lr

import tuner
from trainables.data import loading
from tuner.scheduling.sampler import Sampler

RUN_SCRIPT = Path(tuner.__file__).with_name("run.py")
rng = np.random.default_rng(0)


def suggest_random_settings(sampler: Sampler, trial: int) -> dict:
    """Replace TPE, which would take an hour for 10,000 trials, with random search."""
    domains = sampler.space.varied
    return {name: domain.denormalize_value(rng.random()) for name, domain in domains.items()}


def time_python(*arguments: object, exit_code: int = 0, repeats: int = 3) -> float:
    """Return the median seconds of `repeats` runs of Python with `arguments`."""
    command, durations = [sys.executable, *map(str, arguments)], []
    for _ in range(repeats):
        start = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == exit_code, result.stderr
        durations.append(time.perf_counter() - start)
    return float(np.median(durations))


def time_commands(trial_count: int, study_directory: Path) -> dict[str, float]:
    """Simulate `trial_count` trials in `study_directory`, and return each command's seconds."""
    fingerprint = loading.load_splits("demo").fingerprint
    spec = create_spec(trials=trial_count, first_rung=3, fingerprint=fingerprint)
    with patch.object(Sampler, "suggest_settings", suggest_random_settings):
        create_stored_study(
            study_directory, spec, lambda run, step: score_by_lr(run, step) + rng.normal(0, 0.01)
        )
    resume = (RUN_SCRIPT, "uarn", "--local", "--steps", 9, "--out", study_directory)
    load = f"import tuner; study = tuner.load({str(study_directory)!r})"
    return {
        "--help": time_python(RUN_SCRIPT, "--help"),
        "an invalid option": time_python(RUN_SCRIPT, "uarn", "--set", "tau=2", exit_code=1),
        "a rejected resume": time_python(*resume, "--seed", 1, exit_code=1),
        **{
            command: time_python(RUN_SCRIPT, command, study_directory)
            for command in ("status", "export", "report")
        },
        "resuming a finished search": time_python(*resume, repeats=1),
        "tuner.load": time_python("-c", load),
        "tuner.compare": time_python("-c", f"{load}; tuner.compare(study, study)"),
        "study.plots": time_python("-c", f"{load}; study.plots()"),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        trial_counts = list(map(int, sys.argv[1:])) or [24, 100, 1000, 10_000]
        timings = {
            count: time_commands(count, Path(directory, str(count))) for count in trial_counts
        }
        print(pd.DataFrame(timings).round(2))
