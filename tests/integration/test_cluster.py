"""The real `ray up cluster.yaml` on a virtual head and two workers, controlled from a laptop.

The tests share one cluster and must run in order. Its GPUs are logical.
"""

import json
import random
import re
import resource
import shutil
import signal

import pandas as pd
import pytest
import timm
import yaml

# Private Ray API: the simulated cloud provider.
from ray.autoscaler._private.fake_multi_node import node_provider as fake_provider
from safetensors.torch import save_file
from support import virtual_cluster
from support.cli import ROOT, wait_until
from support.fault_injection import FaultInjector
from support.images import create_domain
from support.virtual_cluster import SUPERVISOR, TIMEOUT_SECONDS, read_output

MISSING_REQUIREMENT = virtual_cluster.find_missing_requirement()
pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(bool(MISSING_REQUIREMENT), reason=str(MISSING_REQUIREMENT)),
]

LAPTOP_CLI, HEAD_CLI = "python tuner/run.py", f"python {ROOT}/tuner/run.py"
SHORT_SEARCH = "--steps 9 --confirm 0 --set batch_size=8"
WORKERS = {"worker1", "worker2"}
START_UNRELATED_RAY = (
    "echo >> ray_bootstrap_config.yaml; ray get-auth-token --generate; ray start --head "
    "--num-cpus=1 --include-dashboard=false --object-store-memory=80000000 --disable-usage-stats"
)
RUN_UNRELATED_JOB = (
    "python -c 'import ray; ray.init(); print(ray.get(ray.remote(lambda: 6 * 7).remote()))'"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with virtual_cluster.VirtualCluster(
        tmp_path_factory.mktemp("cluster"),
        gpus={"worker1": [2], "worker2": [0]},
        fast_failure_detection=True,
    ) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def remove_leftover_jobs(cluster):
    """The job of a failed test would occupy the GPUs, and make the following tests fail too."""
    yield
    cluster.remove_jobs()


def load_trials(cluster, study):
    return pd.read_parquet(cluster.checkout / study / "trials.parquet")


def get_active_nodes(cluster):
    return {run.node for run in cluster.load_head_runs()}


def test_search_fails_instead_of_running_locally_when_the_cluster_is_down(cluster):
    error = cluster.laptop.run_command(f"{LAPTOP_CLI} uarn", expected_code=1).splitlines()[-1]
    assert re.match(r"error: .*10\.77\.0\.2.*`ray up cluster.yaml`.*--local", error)
    assert not (cluster.checkout / "studies").exists()


def test_search_uses_worker_gpus_and_survives_a_laptop_crash(cluster):
    (cluster.checkout / "private.txt").write_text("private")
    (cluster.checkout / "tuner/private.txt").write_text("private")
    cluster.run_ray_up()
    head, laptop, study = cluster.head, cluster.laptop, "studies/uarn-demo"
    search = laptop.start_command(f"exec {LAPTOP_CLI} uarn")  # The workers have not joined yet.
    wait_until(lambda: get_active_nodes(cluster) >= WORKERS, TIMEOUT_SECONDS)
    expected_limit = min(65536, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    for host in (head, cluster.worker1):
        raylet = host.find_processes("raylet/raylet --raylet")[0]
        assert raylet.rlimit(resource.RLIMIT_NOFILE)[0] == expected_limit
    laptop.crash()
    assert "Running on the cluster at root@10.77.0.2" in read_output(search, expected_code=None)
    assert not head.find_processes("ray::Trial") + head.find_processes("ray::Resource")
    laptop.boot()  # Ray's record of the cluster was in /tmp, which is now empty.

    assert "running on the cluster" in laptop.run_command(f"{LAPTOP_CLI} status {study}")
    assert set(load_trials(cluster, study)["node"]) >= WORKERS
    for option in ("--local", "--trials 50"):
        error = laptop.run_command(f"{LAPTOP_CLI} uarn {option}", expected_code=1)
        assert "is running on the cluster" in error
    supervisor, _ = head.find_processes(SUPERVISOR)
    cluster.run_ray_up()
    assert supervisor.is_running()

    # Without its endpoint file, the study looks like a copy from another machine.
    for endpoint_file in laptop.home.glob(".uda-tuner/routes/*"):
        endpoint_file.unlink()
    assert "repeat its command here" in laptop.run_command(f"{LAPTOP_CLI} status {study}")
    search = laptop.start_command(f"exec {LAPTOP_CLI} uarn")
    assert search.stdout.readline().startswith("Attached")
    (cli_process,) = laptop.find_processes("tuner/run.py uarn")
    wait_until(cli_process.children, TIMEOUT_SECONDS)  # Its next ssh shows that it is streaming.
    cli_process.send_signal(signal.SIGINT)
    assert "Detached" in read_output(search, expected_code=None)
    assert supervisor.is_running()
    assert "Stopped" in laptop.run_command(f"{LAPTOP_CLI} stop {study}")
    assert "interrupted" in set(load_trials(cluster, study)["state"])
    assert "running" not in laptop.run_command(f"{LAPTOP_CLI} status {study}")
    assert not cluster.load_head_runs()
    assert not [path for host in cluster.nodes for path in host.disk.rglob("private.txt")]


def test_cluster_rejects_clients_without_the_token(cluster):
    list_jobs = (
        "python -c \"from urllib.request import urlopen; urlopen('http://{}:8299/api/jobs/')\""
    )
    assert "Connection refused" in cluster.laptop.run_command(list_jobs.format("head"), 1)
    assert "401" in cluster.head.run_command(list_jobs.format("127.0.0.1"), 1)
    connect = "python -c \"import ray; ray.init('10.77.0.2:6399')\""
    assert "AuthenticationError" in cluster.laptop.run_command(connect, 1)
    assert not cluster.head.find_processes("ray.util.client")


def test_worker_sees_only_its_assigned_gpus(cluster):
    raylet = cluster.worker1.find_processes("raylet/raylet --raylet")[0]
    assert raylet.environ()["CUDA_VISIBLE_DEVICES"] == "2"


def test_images_and_weights_are_uploaded_and_extracted_once_and_the_model_is_fetched(cluster):
    head, laptop, checkout = cluster.head, cluster.laptop, cluster.checkout
    create_domain(checkout / "a")
    create_domain(checkout / "b", flat=True)
    save_file(timm.create_model("test_resnet").state_dict(), checkout / "w.safetensors")
    options = "--source a --target b --set backbone=test_resnet --set weights=w.safetensors"
    options += " --recipe frozen --set image_size=32"
    search = f"{LAPTOP_CLI} htan {options} {SHORT_SEARCH} --trials 2 --out custom"
    assert "MB of images and weights" in laptop.run_command(search)
    assert load_trials(cluster, "custom")["objective"].notna().all()
    (keys_path,) = head.home.glob(".cache/uda-tuner/features-v1/*/keys")
    assert keys_path.stat().st_size == 60 * 16  # the workers extracted each image once
    best_config = yaml.safe_load((checkout / "custom/best.yaml").read_text())
    assert best_config["settings"]["weights"] == f"{virtual_cluster.HOME}/work/w.safetensors"

    train = laptop.start_command(f"exec {LAPTOP_CLI} train custom/best.yaml --seeds 2 --out model")
    wait_until(lambda: head.find_processes(SUPERVISOR), TIMEOUT_SECONDS)
    laptop.find_processes("run.py train")[0].kill()
    assert "MB of images and weights" not in read_output(train, expected_code=None)
    wait_until(lambda: not head.find_processes(SUPERVISOR), TIMEOUT_SECONDS)
    assert " predict model " in laptop.run_command(f"{LAPTOP_CLI} status model")
    assert len(json.loads((checkout / "model/metrics.json").read_text())["seeds"]) == 2
    laptop.run_command(f"{LAPTOP_CLI} predict model b --out labels.csv")
    assert len(pd.read_csv(checkout / "labels.csv")) == len(list(checkout.glob("b/*")))


def test_images_on_the_head_are_read_there_and_the_head_connects_directly(cluster):
    head, laptop = cluster.head, cluster.laptop
    create_domain(head.home / "a")
    create_domain(head.home / "b", flat=True)
    search = f"dann --source ~/a --target ~/b {SHORT_SEARCH} --trials 2 --out study"
    assert "MB of images and weights" not in laptop.run_command(f"{LAPTOP_CLI} {search}")
    assert "against source-only" in laptop.run_command(f"{LAPTOP_CLI} ablate study --seeds 1")
    assert (cluster.checkout / "study/figures/ablation.pdf").exists()
    error = laptop.run_command(f"{LAPTOP_CLI} dann --source ~/c --target ~/b", expected_code=1)
    assert re.search("on the cluster: .*/mnt/home/c does not exist", error)

    assert "Running on the cluster at 10.77.0.2:6399" in head.run_command(f"{HEAD_CLI} {search}")
    head_trials = pd.read_parquet(head.home / "study/trials.parquet")
    # Trial 0 is never pruned, so its score does not depend on timing.
    assert head_trials["objective"][0] == load_trials(cluster, "study")["objective"][0]
    error = head.run_command(f"{HEAD_CLI} uarn --threads 999", expected_code=1)
    assert "no node with a GPU has more" in error
    assert any(path.stat().st_size for path in cluster.checkout.glob("study/logs/driver-*.log"))


def test_plugin_search_through_the_jobs_api_shares_the_cluster_with_another_study(cluster):
    head, laptop = cluster.head, cluster.laptop
    laptop.start_command(f"{LAPTOP_CLI} dann --steps 18 --trials 9000 --out long >/dev/null")
    wait_until(lambda: get_active_nodes(cluster) >= WORKERS, TIMEOUT_SECONDS)
    shutil.copy(ROOT / "examples/entropy.py", head.home / "plugin.py")  # No worker has this file.
    head.run_command(
        "RAY_AUTH_TOKEN=$(cat .uda-tuner/setup/token) RAY_ADDRESS=http://127.0.0.1:8299 "
        f"{HEAD_CLI} plugin:Entropy {SHORT_SEARCH} --trials 2 --out short"
    )
    trials = pd.read_parquet(head.home / "short/trials.parquet")
    assert trials["weight"].tolist() == [0.1, 0.1]
    assert set(trials["node"]) <= WORKERS
    assert "Stopped" in laptop.run_command(f"{LAPTOP_CLI} stop long")
    assert len(load_trials(cluster, "long")) < 9000


def test_search_completes_after_driver_head_and_worker_failures(cluster, monkeypatch):
    def start_unrelated_ray_and_run_ray_up(run_ray_up=cluster.run_ray_up):
        for host in (cluster.head, cluster.worker2):  # The next test needs these instances.
            host.run_command(START_UNRELATED_RAY)
        run_ray_up()

    monkeypatch.setattr(cluster, "run_ray_up", start_unrelated_ray_and_run_ray_up)
    arguments = "dann --steps 360 --confirm 0 --no-prune --set batch_size=16"
    injector, rng = FaultInjector(cluster, "faults", 8, arguments), random.Random(0)
    for fault in ("driver", "head"):
        assert injector.inject_fault(fault, rng, max_delay_seconds=1)
    # Ray never restarts a worker that is lost during its setup, so wait for both to be set up.
    (log,) = cluster.head.disk.glob("tmp/uda-tuner-0/ray/session_2*/logs/monitor.out")
    wait_until(
        lambda: len(re.findall("New status.*up-to-date", log.read_text())) >= 2, TIMEOUT_SECONDS
    )
    assert injector.inject_fault("worker", rng, max_delay_seconds=1, worker=cluster.worker1)
    injector.verify_study()
    wait_until(lambda: cluster.worker1.find_processes("raylet"), TIMEOUT_SECONDS)


def test_ray_down_spares_unrelated_ray_instances_and_the_study_resumes_locally(cluster):
    laptop, shared_hosts = cluster.laptop, (cluster.head, cluster.worker2)
    unrelated_processes = [
        process for host in shared_hosts for process in host.find_processes("socket_name=/tmp/ray/")
    ]
    assert unrelated_processes
    command = f"{LAPTOP_CLI} dann --steps 18 --confirm 0 --out resumed"
    search = laptop.start_command(f"{command} --trials 9000")
    wait_until(lambda: cluster.worker2.find_processes("uda-tuner-0"), TIMEOUT_SECONDS)
    wait_until(lambda: any(run.has_ended for run in cluster.load_head_runs()), TIMEOUT_SECONDS)
    laptop.run_command("ray down -y cluster.yaml")
    assert "Stopped. Finished runs are kept" in read_output(search, expected_code=None)
    assert not [process for host in cluster.hosts for process in host.find_processes("uda-tuner-0")]
    assert all(process.is_running() for process in unrelated_processes)
    assert all("42" in host.run_command(RUN_UNRELATED_JOB).split() for host in shared_hosts)
    trial_count = len(load_trials(cluster, "resumed"))
    assert "Resuming" in laptop.run_command(f"{command} --trials {trial_count + 1} --local")
    assert load_trials(cluster, "resumed")["node"].iloc[-1] == "laptop"


def test_autoscaler_scales_gpu_workers_from_zero_and_back(cluster):
    """It uses Ray's simulated cloud provider with the node types of cluster/aws.yaml."""
    laptop, head_id = cluster.laptop, fake_provider.FAKE_HEAD_NODE_ID
    config = yaml.safe_load((cluster.checkout / "cluster/aws.yaml").read_text())
    head_type, gpu_type = config["available_node_types"].values()
    gpu_type["resources"] |= {"CPU": 1, "object_store_memory": 10**8}
    config |= {
        "provider": {
            "type": "external",
            "module": f"{fake_provider.__name__}.FakeMultiNodeProvider",
            "head_node_id": head_id,
            "use_node_id_as_ip": True,
            "launch_multiple": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            "ray.head.default": head_type | {"max_workers": 0},
            "gpu": gpu_type,
        },
        "head_node_type": "ray.head.default",
        "idle_timeout_minutes": 0.05,
        "max_workers": 2,
        "file_mounts": {},
    }
    (cluster.checkout / "autoscaling.yaml").write_text(yaml.safe_dump(config))
    laptop.run_command(
        "echo {} > ~/ray_bootstrap_config.yaml; RAY_FAKE_CLUSTER=1 RAY_enable_autoscaler_v2=1 "
        f"RAY_CLOUD_INSTANCE_ID={head_id} RAY_OVERRIDE_NODE_ID_FOR_TESTING={head_id} "
        "AUTOSCALER_UPDATE_INTERVAL_S=1 ray start --head --num-cpus=0 --include-dashboard=false "
        "--disable-usage-stats --autoscaling-config=$PWD/autoscaling.yaml >/dev/null 2>&1"
    )
    search = f"{LAPTOP_CLI} dann {SHORT_SEARCH} --trials 4 --address auto --out autoscaled"
    assert re.search(r"0 GPUs\. .* to 2 workers", laptop.run_command(search))
    assert len(load_trials(cluster, "autoscaled")) == 4
    wait_until(lambda: len(laptop.find_processes("--raylet_socket_name")) == 1, TIMEOUT_SECONDS)
