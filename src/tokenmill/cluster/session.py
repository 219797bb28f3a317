"""This process's one connection to Ray: to a private Ray that it starts, or to a given cluster."""

import contextlib
import importlib.util
import logging
import os
import secrets
import site
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

from tokenmill.errors import LoadError

logger = logging.getLogger(__name__)

_PRIVATE_START_S = 120
_OBJECT_STORE_BYTES = 256 * 2**20  # only very large messages pass through it
# Ray reads these when it is imported.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a late call would start a Ray with Ray's own defaults
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would print a stack on SIGTERM
}
_PRIVATE_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # On Linux too, this binds to loopback, and stops asking for a route to learn the address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}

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
    """Ray lives on a thread of its own.

    There it leaves our signal handlers alone, and a hang can be abandoned. Linux kills Ray's
    processes when the thread that started them ends, so even SIGKILL leaves none behind.
    """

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
    cleanup.enter_context(_environment(_ENVIRONMENT | ({} if address else _PRIVATE_ENVIRONMENT)))
    import ray

    if ray.is_initialized():
        if address is None:
            raise LoadError("This program is connected to Ray already. Set ray_address='auto'.")
        return
    logging.getLogger("ray").setLevel(logging.ERROR)
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address:
        cleanup.callback(ray.shutdown)
        ray.init(address, **quiet)
        return

    # Not in TMPDIR, whose path can be too long for Ray's sockets.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    folder = cleanup.enter_context(tempfile.TemporaryDirectory("", "tokenmill-", parent, True))
    # Unless its home has this file, Ray asks the clouds' metadata addresses where it runs.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    logger.info("Starting a private Ray. Its logs are in %s/session_latest/logs.", folder)
    cleanup.callback(ray.shutdown, wait_for_processes=True)
    with _environment({"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}):
        ray.init(
            "local",
            num_cpus=0,  # or it would start an idle worker for each
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
            **quiet,
        )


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
