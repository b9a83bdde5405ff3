"""A cluster of virtual hosts, built from Linux namespaces.

Each host has its own network, process table, home directory and /tmp. A bridge connects the hosts
to each other and to nothing else.
"""

import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from support.cli import ROOT, wait_until
from tuner.remote import agent
from tuner.storage.run_store import RunStore

HOME = "/mnt/home"
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
ADDRESSES = {
    "head": "10.77.0.2",
    "worker1": "10.77.0.3",
    "worker2": "10.77.0.4",
    "laptop": "10.77.0.9",
}
# It only detects hangs. On two shared cores, a correct command can take three minutes.
TIMEOUT_SECONDS = 900
# With these values, Ray detects a lost node in about 15 s instead of a minute.
FAST_FAILURE_DETECTION = (
    "SetEnv RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=4000 "
    "RAY_health_check_failure_threshold=3 AUTOSCALER_HEARTBEAT_TIMEOUT_S=20 "
    "AUTOSCALER_UPDATE_INTERVAL_S=2"
)
SUPERVISOR = "-m tuner.remote.supervisor /"  # It matches the supervisor and driver of any job.
BOOT_SCRIPT = """
set -e
hostname {name}
mount -t tmpfs none /dev/shm
mount --bind {disk}/passwd /etc/passwd
mount --bind {disk}/hosts /etc/hosts
mount --bind {disk} /mnt
{bind_mounts}
mount --rbind /mnt/tmp /tmp
mount -t tmpfs none /run
mkdir /run/sshd
ip link set lo up
ulimit -Sn 1024  # This is the limit of a typical login.
/usr/sbin/sshd -D -f /mnt/sshd_config &
echo up
read -r _  # The host shuts down when the test process exits, even if it is killed.
"""


def find_missing_requirement():
    """Return the reason why this machine cannot create virtual hosts, or None if it can."""
    if os.geteuid():
        return "needs root to create namespaces"
    for program in ("sshd", "ssh", "rsync", "ip", "unshare", "nsenter"):
        if not shutil.which(program, path=PATH):
            return f"needs {program} (Debian: openssh-server, rsync, iproute2)"
    if subprocess.run(["unshare", "-npfm", "true"], capture_output=True).returncode:
        return "needs permission to create namespaces"
    return None


def _start_namespace(*arguments):
    process = subprocess.Popen(
        ["unshare", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={"PATH": PATH},
    )
    assert process.stdout.readline() == "up\n"
    return process


def read_output(process, expected_code=0, timeout=TIMEOUT_SECONDS):
    """Wait for `process`, check its exit code unless `expected_code` is None, return its output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired as error:
        error.add_note((error.output or b"").decode(errors="replace"))
        raise
    assert expected_code is None or process.returncode == expected_code, output
    return output


class Host:
    """One virtual machine of `cluster`. `disk` and `home` are paths outside its namespaces."""

    def __init__(self, name, cluster):
        self.name, self.address, self.cluster = name, ADDRESSES[name], cluster
        self.disk = cluster.directory / name
        self.home = self.disk / "home"
        shutil.copytree(cluster.directory / "keys", self.home / ".ssh")
        users = Path("/etc/passwd").read_text().splitlines()
        (self.disk / "passwd").write_text("\n".join([f"root::0:0::{HOME}:/bin/bash", *users[1:]]))
        entries = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        (self.disk / "hosts").write_text("".join(["127.0.0.1 localhost\n", *entries]))
        (self.disk / "sshd_config").write_text(
            f"HostKey {HOME}/.ssh/key\nAuthorizedKeysFile .ssh/key.pub\nStrictModes no\n"
            "PasswordAuthentication no\n"
            f"{FAST_FAILURE_DETECTION if cluster.fast_failure_detection else ''}\n"
        )
        self.boot()

    def boot(self):
        """Start the host with an empty /tmp, and connect it to the bridge."""
        shutil.rmtree(self.disk / "tmp", ignore_errors=True)
        (self.disk / "tmp").mkdir()
        # The host's own /tmp would hide an interpreter or a checkout under the real one.
        bind_mounts = [
            f"mount --mkdir --bind {path} /mnt{path}"
            for path in sorted({sys.base_prefix, sys.prefix, str(ROOT)})
            if path.startswith("/tmp/")
        ]
        script = BOOT_SCRIPT.format(
            name=self.name, disk=self.disk, bind_mounts="\n".join(bind_mounts)
        )
        flags = ("--net", "--pid", "--uts", "--mount-proc", "--kill-child")
        self.process = _start_namespace(*flags, "bash", "-c", script)
        self.init_pid = psutil.Process(self.process.pid).children()[0].pid
        # After a change of MAC address, other hosts' ARP caches would be stale for up to a minute.
        interface = f"eth0 address 02:00:00:00:00:0{self.address[-1]} netns {self.init_pid}"
        self.cluster.configure_bridge(f"link add {self.name} type veth peer name {interface}")
        self.cluster.configure_bridge(f"link set {self.name} master br0 up")
        self.run_command(f"ip addr add {self.address}/24 dev eth0 && ip link set eth0 up")
        self.run_command("ip route add default via 10.77.0.1")

    def crash(self):
        """Disconnect the host and then kill its processes, as a power failure would."""
        self.cluster.configure_bridge(f"link del {self.name}")
        psutil.Process(self.init_pid).kill()
        self.process.communicate()

    def set_link_state(self, state):
        """Set the host's network link "up" or "down"."""
        self.cluster.configure_bridge(f"link set {self.name} {state}")

    def start_command(self, command):
        """Start a shell `command` in ~/work, or in ~ if there is none, and return its process."""
        nsenter = ("nsenter", "-t", str(self.init_pid), "--net", "--pid", "--uts", "--mount")
        return subprocess.Popen(
            [*nsenter, "bash", "-c", f"cd && cd work 2>/dev/null; {command}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={"HOME": HOME, "PATH": PATH, "LANG": "C.UTF-8", "HF_HUB_OFFLINE": "1"},
        )

    def run_command(self, command, expected_code=0):
        """Run a shell `command`, check its exit code and return its output."""
        return read_output(self.start_command(command), expected_code)

    def find_processes(self, substring):
        """Return the host's processes whose command line contains `substring`."""
        processes, namespace = [], Path(f"/proc/{self.init_pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_on_host = Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace
                if is_on_host and substring in " ".join(process.cmdline()):
                    processes.append(process)
        return processes


class VirtualCluster:
    """A context manager for a head, two workers, and a laptop with a checkout in ~/work.

    Args:
        directory: Where the hosts' disks are stored.
        gpus: The indices of the logical GPUs of each host, by host name.
        fast_failure_detection: Whether to shorten Ray's health check timeouts.
    """

    def __init__(self, directory, gpus, fast_failure_detection=False):
        self.directory, self.fast_failure_detection = directory, fast_failure_detection
        (directory / "keys").mkdir()
        key_options = ("-q", "-t", "ed25519", "-N", "", "-f", directory / "keys/key")
        subprocess.run(["ssh-keygen", *key_options], check=True)
        self.bridge = _start_namespace("--net", "bash", "-c", "echo up; read -r _")
        self.configure_bridge("link add br0 type bridge")
        self.configure_bridge("link set br0 up")
        self.hosts = [Host(name, self) for name in ADDRESSES]
        self.head, self.worker1, self.worker2, self.laptop = self.hosts
        self.nodes = self.hosts[:3]
        self.checkout = self.laptop.home / "work"
        for name in ("tuner", "trainables", "search_spaces", "cluster"):
            shutil.copytree(ROOT / name, self.checkout / name)
        shutil.copy(ROOT / "pyproject.toml", self.checkout)
        config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
        config["auth"] |= {"ssh_user": "root", "ssh_private_key": "~/.ssh/key"}
        config["provider"] |= {
            "head_ip": self.head.address,
            "worker_ips": [self.worker1.address, self.worker2.address],
            "gpus": {ADDRESSES[name]: indices for name, indices in gpus.items()},
        }
        (self.checkout / "cluster.yaml").write_text(yaml.safe_dump(config))
        for host in self.nodes:
            self._create_venv(host)

    def _create_venv(self, host):
        """Expose the dependencies, but not the project, because pip can reach no package index."""
        venv = host.home / ".uda-tuner/venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        site_packages = next(venv.glob("lib/*/site-packages"))
        (site_packages / "shared.pth").write_text(sysconfig.get_path("purelib"))

    def run_ray_up(self):
        """Run `ray up` on the laptop."""
        self.laptop.run_command("ray up -y cluster.yaml")

    def load_head_runs(self):
        """Return the current runs of the only study on the head, or none if there is no study."""
        for path in self.head.home.glob(".uda-tuner/stays/*/out/study.db"):
            with suppress(sqlite3.Error), RunStore(path) as store:  # It may be released meanwhile.
                return store.load_runs()
        return []

    def remove_jobs(self):
        """Kill the running CLI commands, stop the head's jobs and delete their directories."""
        for host in (self.laptop, self.head):
            for process in host.find_processes("tuner/run.py"):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        for job_directory in self.head.home.glob(".uda-tuner/stays/*"):
            agent.request_stop(job_directory)
        wait_until(lambda: not self.head.find_processes(SUPERVISOR), TIMEOUT_SECONDS)
        shutil.rmtree(self.head.home / ".uda-tuner/stays", ignore_errors=True)

    def configure_bridge(self, arguments):
        """Run `ip` with `arguments` in the network namespace of the bridge."""
        nsenter = ("nsenter", "-t", str(self.bridge.pid), "--net")
        subprocess.run([*nsenter, "ip", *shlex.split(arguments)], check=True, env={"PATH": PATH})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*(host.process for host in self.hosts), self.bridge]:
            if process.poll() is None:
                process.communicate()
        time.sleep(0.2)  # The kernel kills the hosts' other processes asynchronously.
