"""`tokenmill serve --replicas`, with real Ray and real weights."""

import contextlib
import random
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import GPT2, SMOLLM
from tests.support.drills import (
    ENDLESS,
    FLAGS,
    IS_FULL,
    Crowd,
    check_that_a_hang_up_cancels,
    full_only,
    kill,
    open_stream,
    refusal,
    replicas,
    wait_for_replicas,
    wait_until,
)
from tests.support.servers import COMMAND, DEADLINE_S, serve
from tokenmill import LLM, LoadError
from tokenmill.core.config import ModelConfig
from tokenmill.core.resources import usable_cores

needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="two replicas need two cores")


@needs_two_cores
def test_two_replicas_from_start_to_end(single_engine_replies, network):
    """One test, since they share a start of Ray."""
    with serve(SMOLLM, *FLAGS, "--replicas", "2") as server:
        check_that_only_loopback_is_listened_on(server, network)
        check_that_a_hang_up_cancels(server)
        if IS_FULL:
            check_that_kills_change_no_reply(server, single_engine_replies, num_kills=20)
        check_the_loss_of_one_replica_and_then_the_other(server, single_engine_replies)
    assert server.process.returncode == 0
    assert not network.processes()


def check_that_only_loopback_is_listened_on(server, network):
    listening = [
        (process.pid, socket.laddr.ip)
        for process in network.processes()
        for socket in process.net_connections()
        if socket.status == psutil.CONN_LISTEN
    ]
    assert {pid for pid, _ in listening} > {replica["pid"] for replica in replicas(server)}
    assert [(pid, ip) for pid, ip in listening if not ip.endswith("127.0.0.1")] == []


def check_that_kills_change_no_reply(server, expected, num_kills):
    generator = random.Random(0)
    for _ in range(num_kills):
        crowd = Crowd(server)
        crowd.wait_for_chunks(generator.randrange(5, 80))
        victim = generator.choice([replica for replica in replicas(server) if replica["running"]])
        kill(victim)
        assert crowd.unfinished() and server.get("/health").status_code == 200
        assert crowd.replies() == expected
        wait_for_replicas(server, 2, other_than=[victim])
    num_moved = list(map(int, re.findall(r"Jobs to move: (\d+)", server.read_log())))
    print("Replies moved by each kill:", num_moved)
    assert len(num_moved) == num_kills and sum(num_moved) >= num_kills


def check_the_loss_of_one_replica_and_then_the_other(server, expected):
    crowd = Crowd(server)
    crowd.wait_for_chunks(4, "tool")
    first, second = replicas(server)
    kill(first)
    wait_for_replicas(server, 1, other_than=[first])
    assert server.get("/health").status_code == 200
    kill(second)
    wait_for_replicas(server, 0)
    assert crowd.unfinished()
    assert server.get("/health").status_code == 503
    assert server.post("/v1/completions", prompt="Hi", stream=True).status_code == 503
    assert crowd.replies() == expected
    assert server.get("/health").status_code == 200


@full_only
@needs_two_cores
def test_replicas_are_added_under_load_and_drain_before_they_go(network):
    scaling = ("--max-replicas", "2", "--requests-per-replica", "2", "--scale-down-delay", "1")
    with serve(SMOLLM, *FLAGS, *scaling) as server, contextlib.ExitStack() as load:
        assert len(replicas(server)) == 1
        for _ in range(4):
            load.enter_context(open_stream(server, **ENDLESS, n=4))
        wait_for_replicas(server, 2)
        load.close()

        # One on each, which is too few for two.
        with open_stream(server, **ENDLESS) as one, open_stream(server, **ENDLESS) as other:
            wait_until(lambda: any(r["draining"] and r["running"] for r in replicas(server)))
            (draining,) = [replica for replica in replicas(server) if replica["draining"]]
            with open_stream(server, **ENDLESS):
                wait_until(lambda: sum(r["running"] for r in replicas(server)) == 3)
                assert draining in replicas(server)
            assert all(b'"completion_tokens":1000' in stream.read() for stream in (one, other))
        wait_until(lambda: not psutil.pid_exists(draining["pid"]))
        assert len(replicas(server)) == 1
        assert "has drained" in server.read_log() and "is lost" not in server.read_log()


@full_only
def test_two_models_share_a_memory_budget(network):
    with serve(
        SMOLLM, GPT2, "--replicas", "1", "--threads", "1", "--memory-budget", "800MiB"
    ) as server:
        for model in (GPT2, SMOLLM):  # only one fits
            server.complete(model=model, prompt="Hi", max_tokens=2)
            assert [replica["model"] for replica in replicas(server)] == [model]
    assert not network.processes()


@full_only
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_private_ray_addresses_nothing_but_loopback(tmp_path, network):
    script = f"""
import ray
from tokenmill import LLM
with LLM({SMOLLM!r}, replicas=1) as llm:
    llm.generate("Hi")
"""
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
    command = [*trace, "-o", tmp_path / "trace", sys.executable, "-c", script]
    subprocess.run(command, check=True, timeout=DEADLINE_S)
    pattern = r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.+?)"'
    addresses = set(re.findall(pattern, (tmp_path / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@full_only
@pytest.mark.parametrize(
    ("stage", "ending"),
    [("Starting a private Ray", "SIGTERM"), ("is up on", "SIGKILL"), ("is up on", "SIGINT")],
)
def test_no_ending_leaves_a_process_or_a_file(stage, ending, network):
    command = [*COMMAND, "serve", SMOLLM, *FLAGS, "--replicas", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        start = next(line for line in process.stderr if "private Ray" in line)
        folder = Path(re.search(r"(\S+)/session_latest", start)[1])
        assert stage in start or any(stage in line for line in process.stderr)
        wait_until(lambda: len(network.processes()) > 5)
        process.send_signal(getattr(signal, ending))
        process.wait(DEADLINE_S)
    wait_until(lambda: not network.processes(), deadline_s=20)  # Ray's agents would stay for 60
    assert not folder.exists()


@full_only
def test_a_crash_of_ray_ends_the_command_and_leaves_nothing(network):
    with serve(SMOLLM, *FLAGS, "--replicas", "1") as server:
        (head,) = [process for process in network.processes() if process.name() == "gcs_server"]
        head.kill()
        assert server.process.wait(DEADLINE_S) != 0
        wait_until(lambda: not network.processes(), deadline_s=20)
        assert not Path(re.search(r"(\S+)/session_latest", server.read_log())[1]).exists()


@full_only
def test_a_replica_that_cannot_be_placed_ends_the_command(network):
    message = refusal(SMOLLM, "--replicas", "1", "--min-memory", "900TiB")
    assert "Ray found no room for 1 replicas" in message
    assert not network.processes()


@full_only
def test_a_replica_that_cannot_load_ends_the_command(network):
    message = refusal(SMOLLM, "--replicas", "1", "--kernels", "none")
    assert "A replica cannot load" in message and "portable" in message
    assert not network.processes()


def test_more_replicas_than_cores_are_refused(network):
    assert "999 replicas need 999 cores" in refusal(SMOLLM, "--replicas", "999")


def test_an_unreachable_cluster_ends_the_command(network, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or it looks for a route out
    message = refusal(SMOLLM, "--ray-address", "127.0.0.1:9", "--cluster-timeout", "2")
    assert "Cannot join the Ray cluster at 127.0.0.1:9" in message


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(LoadError, match=r"tokenmill\[cluster\]"):
        LLM(SMOLLM, replicas=1)


def test_a_maximum_below_the_minimum_is_refused():
    with pytest.raises(LoadError, match="--max-replicas cannot be below"):
        ModelConfig(model=SMOLLM, replicas=3, max_replicas=2)
