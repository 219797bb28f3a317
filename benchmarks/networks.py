"""Network namespaces with no route out. Ray runs nowhere else, in benchmarks or in tests."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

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
def isolated() -> Iterator[Network]:
    """Moves this thread, and so whatever it starts, into a new network that has only loopback."""
    if sys.platform != "linux":
        raise NoNamespaceError("Network namespaces need Linux.")
    libc = ctypes.CDLL(None, use_errno=True)
    with _OWN_NAMESPACE.open() as outside:
        if libc.unshare(_CLONE_NEWNET):
            cause = os.strerror(ctypes.get_errno())
            raise NoNamespaceError(f"{cause}. Run as root, or under `unshare -r -n`.")
        with _OWN_NAMESPACE.open() as inside:
            network = Network(f"/proc/{os.getpid()}/fd/{inside.fileno()}")
            try:
                ip("link set lo up")
                yield network
            finally:
                network.kill_processes()
                if libc.setns(outside.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "Cannot leave the network namespace.")


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True, timeout=60)
