"""Network namespaces with no route out. Ray runs nowhere else, in benchmarks or in tests."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = Path("/proc/thread-self/ns/net")


class NoNamespaceError(Exception):
    pass


@dataclass(frozen=True)
class Network:
    path: str  # by which `ip` and `nsenter` can name it

    def processes(self) -> list[psutil.Process]:
        """Those that live in it, all of which we started."""
        found, inode = [], Path(self.path).stat().st_ino
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                is_inside = Path(f"/proc/{process.pid}/ns/net").stat().st_ino == inode
                if is_inside and process.pid != os.getpid():
                    found.append(process)
        return found

    def kill_processes(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread, and so whatever it starts, into the network."""
        with _returning():
            _join(Path(self.path))
            yield


@contextlib.contextmanager
def new_network() -> Iterator[Network]:
    """It has only loopback. At the end, whatever still runs in it is killed."""
    if sys.platform != "linux":
        raise NoNamespaceError("Network namespaces need Linux.")
    with _returning():
        _call("unshare", _CLONE_NEWNET)
        ip("link set lo up")
        inside = _OWN_NAMESPACE.open()
    with inside:
        network = Network(f"/proc/{os.getpid()}/fd/{inside.fileno()}")
        try:
            yield network
        finally:
            network.kill_processes()


@contextlib.contextmanager
def isolated() -> Iterator[Network]:
    """Enters a new network. Models must be in the hub's cache by then."""
    offline = mock.patch.dict(os.environ, HF_HUB_OFFLINE="1")
    with new_network() as network, network.entered(), offline:
        yield network


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True, timeout=60)


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with _OWN_NAMESPACE.open() as before:
        _call("setns", before.fileno(), _CLONE_NEWNET)  # so that we never leave without a way back
        try:
            yield
        finally:
            _call("setns", before.fileno(), _CLONE_NEWNET)


def _join(path: Path) -> None:
    with path.open() as namespace:
        _call("setns", namespace.fileno(), _CLONE_NEWNET)


def _call(name: str, *arguments: int) -> None:
    """Python 3.11's `os` has neither call."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        cause = os.strerror(ctypes.get_errno())
        raise NoNamespaceError(f"{name}: {cause}. Run as root, or under `unshare -r -n`.")
