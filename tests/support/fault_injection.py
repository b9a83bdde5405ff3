"""Inject faults into a search on a virtual cluster, and recover from them as a user would."""

import re
import time
from collections import Counter

import pandas as pd

from support.cli import wait_until
from support.virtual_cluster import SUPERVISOR, TIMEOUT_SECONDS, read_output
from tuner.storage.run_store import RunStore

FAULTS = ("worker", "driver", "head", "link")
SEARCH_TIMEOUT_SECONDS = 3600


class FaultInjector:
    """Starts a search from the laptop of `cluster`, with `arguments` as its method and options."""

    def __init__(self, cluster, output_directory, trial_count, arguments):
        self.cluster, self.trial_count = cluster, trial_count
        self.directory = cluster.checkout / output_directory
        self.command = (
            f"python tuner/run.py {arguments} --trials {trial_count} --out {output_directory}"
        )
        self.ended_runs, self.output, self.seen_progress = {}, "", set()
        self.process = cluster.laptop.start_command(self.command)

    def inject_fault(self, fault, rng, max_delay_seconds, worker=None):
        """Wait for training to advance, and inject `fault` after a random delay.

        Args:
            fault: One of `FAULTS`.
            rng: The `random.Random` that draws delays and selects a worker.
            max_delay_seconds: The longest delay.
            worker: The host to crash in a "worker" fault. By default it is a random busy one.

        Returns:
            False if the search had already finished, so that no fault was injected.
        """
        cluster = self.cluster
        self.seen_progress |= self._read_progress()
        wait_until(
            lambda: self._read_progress() - self.seen_progress or self.process.poll() is not None,
            TIMEOUT_SECONDS,
        )
        time.sleep(rng.uniform(0, max_delay_seconds))
        runs = cluster.load_head_runs()
        if all(run.has_ended or run.phase == "baseline" for run in runs):
            return False
        self.ended_runs |= {run.trial: run for run in runs if run.has_ended}
        if fault == "worker":
            workers = (cluster.worker1, cluster.worker2)
            busy_workers = [host for host in workers if host.find_processes("ray::")]
            worker = worker or rng.choice(busy_workers or [cluster.worker1])
            worker.crash()
            worker.boot()
        elif fault == "driver":  # The driver is the child of the supervisor.
            processes = cluster.head.find_processes(SUPERVISOR)
            max(processes, key=lambda process: len(process.parents())).kill()
        elif fault == "link":
            cluster.laptop.set_link_state("down")
            time.sleep(rng.uniform(3, 25))
            cluster.laptop.set_link_state("up")
        else:
            cluster.head.crash()
            cluster.head.boot()
            assert "ray up" in self._wait_for_exit(expected_code=1)
            cluster.run_ray_up()
            self.process = cluster.laptop.start_command(self.command)
        return True

    def _read_progress(self):
        runs = self.cluster.load_head_runs()
        return {(run.trial, run.steps, run.seconds) for run in runs if run.steps}

    def _wait_for_exit(self, expected_code):
        output = read_output(self.process, expected_code, SEARCH_TIMEOUT_SECONDS)
        self.output += output
        return output

    def verify_study(self):
        """Wait for the search, and assert that it is complete with no trial lost or duplicated.

        Returns:
            The number of runs that had ended before some fault, and the number of all runs.
        """
        assert "Train the final model" in self._wait_for_exit(expected_code=0)
        with RunStore(self.directory / "study.db") as store:
            runs = store.load_runs()
        assert all(runs[trial] == run for trial, run in self.ended_runs.items())
        reported = re.findall(r"^trial (\d+) .* (complete|pruned|diverged) ", self.output, re.M)
        assert all(runs[int(trial)].state == state for trial, state in reported)
        assert max(Counter(reported).values()) == 1
        trials = pd.read_parquet(self.directory / "trials.parquet")
        search_trials = trials[trials["phase"] == "search"]
        assert len(search_trials) == search_trials["lr"].nunique() == self.trial_count
        assert set(trials["state"]) <= {"complete", "pruned", "diverged"}
        steps = pd.read_parquet(self.directory / "curves.parquet").groupby("trial")["step"]
        assert steps.max().tolist() == trials["steps"].tolist()
        assert (steps.size()[trials["state"] == "complete"] == 9).all()
        return len(self.ended_runs), len(runs)
