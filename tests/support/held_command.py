"""The command, whose loads and steps wait while a file named `load` or `step` exists."""

import time
from pathlib import Path

from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.cli.main import app


def _held_by(name, method):
    def wait_and_call(*arguments):
        while Path(name).exists():
            Path("waiting").touch()
            time.sleep(0.005)
        return method(*arguments)

    return wait_and_call


if __name__ == "__main__":
    CpuBackend.allocate_cache = _held_by("load", CpuBackend.allocate_cache)
    CpuBackend.forward = _held_by("step", CpuBackend.forward)
    app()
