"""The process as a supervisor sees it: probes, signals and exit statuses."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from tests.support import held_command
from tests.support.servers import DEADLINE_S, Running, wait_until

REQUEST = {"prompt": [5, 6], "max_tokens": 20, "ignore_eos": True}


class Held(Running):
    def hold_request(self, **body):
        (self.folder / "step").touch()
        (self.folder / "waiting").unlink(missing_ok=True)
        reply = self.pool.submit(self.post, "/v1/completions", **REQUEST, **body)
        wait_until((self.folder / "waiting").exists)
        return reply

    def release(self, name):
        (self.folder / name).unlink()

    def probes(self):
        return [self.get(path).status_code for path in ("/health", "/health/live")]

    def signal_and_wait_for_drain(self, number):
        self.process.send_signal(number)
        wait_until(lambda: not _ports_of(self.process))

    def wait_for_exit(self):
        log = self.process.communicate(timeout=DEADLINE_S)[1]
        assert "Traceback" not in log, log
        return self.process.returncode


def _ports_of(process):
    connections = psutil.Process(process.pid).net_connections()
    return [c.laddr.port for c in connections if c.status == psutil.CONN_LISTEN]


@pytest.fixture
def start(tiny, tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(*flags, **variables):
            command = [sys.executable, "-P", held_command.__file__, "serve", tiny("llama")]
            process = subprocess.Popen(
                [*command, "--port", "0", "--threads", "1", *flags],
                cwd=tmp_path,
                env=os.environ | variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            cleanup.enter_context(process)
            (port,) = wait_until(lambda: _ports_of(process))
            server = Held(f"http://127.0.0.1:{port}", "", process)
            server.folder, server.pool = tmp_path, cleanup.enter_context(ThreadPoolExecutor())
            cleanup.callback(process.kill)
            return server

        yield start


def test_a_server_is_alive_while_it_loads_and_early_requests_wait(start, tmp_path):
    (tmp_path / "load").touch()
    server = start()
    early = server.pool.submit(server.complete, **REQUEST)
    assert server.probes() == [503, 200] and not early.done()
    server.release("load")
    assert early.result()["usage"]["completion_tokens"] == 20
    assert server.probes() == [200, 200]


def test_sigterm_does_not_wait_for_a_load(start, tmp_path):
    (tmp_path / "load").touch()
    server = start()
    wait_until((tmp_path / "waiting").exists)
    server.process.terminate()
    assert server.wait_for_exit() == 0


def test_sigterm_lets_running_replies_finish(start):
    server = start()
    reply = server.hold_request(stream=True)
    server.signal_and_wait_for_drain(signal.SIGTERM)
    server.process.terminate()  # supervisors repeat themselves
    with pytest.raises(httpx2.ConnectError):
        server.get("/health")
    server.release("step")
    assert '"finish_reason":"length"' in reply.result().text
    assert server.wait_for_exit() == 0


def test_the_drain_ends_even_if_the_engine_is_stuck(start):
    server = start("--drain-timeout", "0.2", "--step-timeout", "0.01")
    reply = server.hold_request()
    server.process.terminate()
    assert reply.result().status_code == 503
    assert server.wait_for_exit() == 0


def test_a_second_ctrl_c_quits_at_once(start):
    server = start("--drain-timeout", str(10 * DEADLINE_S))
    server.hold_request()
    server.signal_and_wait_for_drain(signal.SIGINT)
    assert server.process.poll() is None
    server.process.send_signal(signal.SIGINT)
    assert server.wait_for_exit() == 130


def test_a_stuck_engine_fails_both_probes_and_the_watchdog_of_systemd(start):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        name = f"tokenmill-test-{os.getpid()}"
        systemd.bind("\0" + name)
        systemd.settimeout(DEADLINE_S)
        server = start("--step-timeout", "0.01", NOTIFY_SOCKET="@" + name, WATCHDOG_USEC="80000")
        assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]

        reply = server.hold_request()
        wait_until(lambda: server.probes() == [503, 503])
        assert server.post("/v1/completions", **REQUEST).status_code == 503
        systemd.settimeout(0.2)
        with pytest.raises(TimeoutError):
            for _ in range(1000):  # more than a socket queues
                systemd.recv(99)

        server.release("step")
        assert reply.result().status_code == 200
        wait_until(lambda: server.probes() == [200, 200])
        systemd.settimeout(DEADLINE_S)
        assert systemd.recv(99) == b"WATCHDOG=1"
