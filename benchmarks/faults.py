"""Inject 20 faults at seeded times into searches on a virtual cluster, for docs/clusters.md.

It needs root:

    PYTHONPATH=tests python benchmarks/faults.py [SEED]
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from support.fault_injection import FAULTS, FaultInjector
from support.virtual_cluster import VirtualCluster

if __name__ == "__main__":
    rng = random.Random(int(sys.argv[1]) if sys.argv[1:] else 0)
    pending_faults, seed = rng.sample(FAULTS * 5, 20), 0
    with (
        tempfile.TemporaryDirectory() as directory,
        VirtualCluster(Path(directory), gpus={"worker1": [0], "worker2": [0]}) as cluster,
    ):
        cluster.run_ray_up()
        while pending_faults:
            start_time, injected_faults, seed = time.monotonic(), [], seed + 1
            arguments = f"uarn --steps 270 --confirm 1 --seed {seed}"
            injector = FaultInjector(cluster, f"study{seed}", 24, arguments)
            while pending_faults and injector.inject_fault(pending_faults[0], rng, 5):
                injected_faults.append(pending_faults.pop(0))
            preserved_count, run_count = injector.verify_study()
            print(
                f"{injected_faults}: {preserved_count} ended runs preserved, {run_count} runs in "
                f"total, {(time.monotonic() - start_time) / 60:.1f} min",
                flush=True,
            )
