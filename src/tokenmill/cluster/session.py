"""This process's one connection to Ray: to a private Ray that it starts, or to a given cluster."""

import contextlib
import importlib.util
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

from tokenmill.core.errors import LoadError

logger = logging.getLogger(__name__)

_PRIVATE_START_S = 120
# Ray reads these when it is imported.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a late call would start a Ray with Ray's own defaults
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would print a stack on SIGTERM
}
_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
# On Linux too, this binds to loopback, and stops asking for a route to learn the address.
_ONLY_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

_lock = threading.Lock()
_session: "_Session | None" = None


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise LoadError("Replicas need Ray Serve. Run: pip install 'tokenmill[cluster]'")


@contextlib.contextmanager
def connected(address: str | None, timeout_s: float) -> Iterator[None]:
    """Models share the connection. It ends with the last of them, and a private Ray with it."""
    global _session
    with _lock:
        session = _session = _session or _Session(address, timeout_s)
        if session.address != address:
            raise LoadError("One process can use only one Ray. Give all models one --ray-address.")
        session.num_users += 1
    try:
        yield
    finally:
        with _lock:
            session.num_users -= 1
            if not session.num_users:
                _session = None
                session.end()


class _Session:
    """Connects on a thread, where Ray leaves our signal handlers alone and a hang can be left."""

    def __init__(self, address: str | None, timeout_s: float) -> None:
        self.address = address
        self.num_users = 0
        self._timeout_s = timeout_s if address else _PRIVATE_START_S
        self._started: Future[None] = Future()
        self._should_end = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tokenmill-ray", daemon=True)
        self._thread.start()
        try:
            self._started.result(self._timeout_s)
        except LoadError:
            raise
        except Exception as error:
            self._should_end.set()
            cause = str(error).strip().partition("\n")[0] or f"no answer in {self._timeout_s:g} s"
            if address is None:
                raise LoadError(f"Ray did not start: {cause}") from error
            raise LoadError(
                f"Cannot join the Ray cluster at {address}: {cause.rstrip('.')}. Run this on one "
                "of its nodes, give --ray-address the head's HOST:PORT, and set RAY_AUTH_MODE and "
                "RAY_AUTH_TOKEN as the cluster has them."
            ) from error

    def end(self) -> None:
        self._should_end.set()
        self._thread.join(self._timeout_s)

    def _run(self) -> None:
        with contextlib.ExitStack() as cleanup:
            try:
                _start(self.address, cleanup)
            except Exception as error:
                self._started.set_exception(error)
            else:
                self._started.set_result(None)
                self._should_end.wait()


def _start(address: str | None, cleanup: contextlib.ExitStack) -> None:
    cleanup.enter_context(_environment(_ENVIRONMENT | ({} if address else _TOKEN)))
    private_ray = None if address else _start_private_ray(cleanup)  # while we import
    import ray
    from ray._private import ray_constants

    if ray.is_initialized():
        if private_ray:
            raise LoadError("This program is connected to Ray already. Set ray_address='auto'.")
        return
    if private_ray:
        kind, _, address = "".join(private_ray.stdout or ()).strip().partition(" ")
        if kind != "address":
            raise RuntimeError(address or "its process ended")
        # What `_ONLY_LOOPBACK` sets, which a Ray that has been imported reads no more.
        cleanup.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
    logging.getLogger("ray").setLevel(logging.ERROR)
    cleanup.callback(ray.shutdown)
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)


def _start_private_ray(cleanup: contextlib.ExitStack) -> subprocess.Popen[str]:
    # Not in TMPDIR, whose path can be too long for Ray's sockets.
    folder = tempfile.mkdtemp(prefix="tokenmill-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
    logger.info("Starting a private Ray. Its logs are in %s/session_latest/logs.", folder)
    private_ray = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("private_ray.py"), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | _ONLY_LOOPBACK | {"PYTHONUSERBASE": site.getuserbase()},
        start_new_session=True,  # replicas must outlast a Ctrl-C, to finish their replies
    )
    return cleanup.enter_context(private_ray)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
