"""Ray nodes in network namespaces, joined by a virtual cable, and told to contact nothing else."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.networks import Network, ip

HEAD_IP, WORKER_IP = "10.99.0.1", "10.99.0.2"
HEAD_ADDRESS = f"{HEAD_IP}:6379"

# A worker node starts only with the switch that also makes Ray look for a route to a public
# address. So the switch is on for the command's own check alone.
_START = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
own_ip = sys.argv[sys.argv.index("--node-ip-address") + 1]
services.get_node_ip_address = lambda address=None: own_ip
main()
"""


@contextlib.contextmanager
def head_node(num_cpus: int, *flags: str) -> Iterator[None]:
    """Call it inside `isolated`. Commands that are started meanwhile can join `HEAD_ADDRESS`."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": home,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # it reports that they are off
        }
        with mock.patch.dict(os.environ, environment):
            ip("link add head type veth peer name worker")
            ip(f"address add {HEAD_IP}/24 dev head")
            ip("link set head up")
            _start(HEAD_IP, num_cpus, "--head", *(flags or ["--include-dashboard=false"]))
            yield


def start_worker_node(network: Network, num_cpus: int) -> None:
    ip(f"link set worker netns {network.path}")
    with network.entered():
        ip(f"address add {WORKER_IP}/24 dev worker")
        ip("link set worker up")
        _start(WORKER_IP, num_cpus, "--address", HEAD_ADDRESS)


def _start(own_ip: str, num_cpus: int, *flags: str) -> None:
    command = [sys.executable, "-c", _START, "start", "--node-ip-address", own_ip, *flags]
    command += [f"--num-cpus={num_cpus}", f"--object-store-memory={100 * 2**20}"]
    with tempfile.TemporaryFile("w+") as log:  # not a pipe, which its daemons would hold open
        if subprocess.run(command, stdout=log, stderr=log, timeout=180).returncode:
            log.seek(0)
            raise RuntimeError(log.read())
