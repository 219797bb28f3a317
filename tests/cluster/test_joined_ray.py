"""On a Ray cluster that was started by others: `--ray-address`, and `serve run`."""

import contextlib
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil

from benchmarks.networks import ip, new_network
from tests.support.checkpoints import SMOLLM
from tests.support.drills import (
    FLAGS,
    Crowd,
    check_that_a_hang_up_cancels,
    full_only,
    kill,
    refusal,
    replicas,
    wait_for_replicas,
    wait_until,
)
from tests.support.ray_nodes import HEAD_ADDRESS, HEAD_IP, WORKER_IP, head_node, start_worker_node
from tests.support.servers import Running, serve

pytestmark = full_only

EXAMPLE = Path(__file__).parents[2] / "examples/ray_serve.yaml"


def test_replies_survive_the_loss_of_a_worker_node(single_engine_replies, network):
    with head_node(num_cpus=1), new_network() as worker:
        start_worker_node(worker, num_cpus=1)
        with serve(SMOLLM, *FLAGS, "--replicas", "2", "--ray-address", HEAD_ADDRESS) as server:
            assert {replica["node"] for replica in replicas(server)} == {HEAD_IP, WORKER_IP}
            assert Crowd(server).replies() == single_engine_replies

            crowd = Crowd(server)
            crowd.wait_for_chunks(30)
            with worker.entered():
                ip("link set worker down")  # first, so that the head hears nothing of it
            worker.kill_processes()
            assert any(r["running"] for r in replicas(server) if r["node"] == WORKER_IP)
            assert crowd.replies() == single_engine_replies

            assert [replica["node"] for replica in replicas(server)] == [HEAD_IP]
            assert server.get("/health").status_code == 200
            assert Crowd(server).replies() == single_engine_replies
            (survivor,) = replicas(server)
        wait_until(lambda: not psutil.pid_exists(survivor["pid"]))


def test_replicas_end_with_a_front_end_that_was_killed(network):
    with head_node(num_cpus=1), serve(SMOLLM, *FLAGS, "--ray-address", HEAD_ADDRESS) as server:
        (replica,) = replicas(server)
        server.process.kill()
        wait_until(lambda: not psutil.pid_exists(replica["pid"]))


def test_a_cluster_without_room_and_a_wrong_token_end_the_command(network, monkeypatch):
    joining = ("--ray-address", HEAD_ADDRESS, "--cluster-timeout", "15")
    with head_node(num_cpus=1), monkeypatch.context() as patch:
        assert "no room for 2 replicas" in refusal(SMOLLM, *joining, "--replicas", "2")
        patch.setenv("RAY_AUTH_TOKEN", "wrong")
        assert "RAY_AUTH_TOKEN" in refusal(SMOLLM, *joining)


def test_serve_run_deploys_the_same_server(single_engine_replies, network):
    command = [Path(sys.executable).with_name("serve"), "run", "--address", HEAD_ADDRESS, EXAMPLE]
    server = Running("http://127.0.0.1:8000", SMOLLM)

    def is_up():
        with contextlib.suppress(httpx2.TransportError):
            return server.get("/health").status_code == 200

    with head_node(num_cpus=3), subprocess.Popen(command) as process:
        try:
            wait_until(is_up)
            assert server.get("/v1/models").json()["data"][0]["id"] == SMOLLM
            crowd = Crowd(server)
            crowd.wait_for_chunks(30)
            victim = max(replicas(server), key=lambda replica: replica["running"])
            kill(victim)
            assert victim["running"] and crowd.replies() == single_engine_replies
            wait_for_replicas(server, 2, other_than=[victim])
            check_that_a_hang_up_cancels(server)
            with serve(SMOLLM, *FLAGS, "--ray-address", "auto") as neighbour:
                assert len(replicas(neighbour)) == 1
            assert server.complete(prompt="Hi", max_tokens=1) and len(replicas(server)) == 2
        finally:
            process.kill()
