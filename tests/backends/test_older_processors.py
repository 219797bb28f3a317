"""The extension must load, and choose what it can run, on processors older than the builder's."""

import platform
import shutil
import subprocess
import sys

import pytest

# Without numpy, whose own wheels may ask more of a processor.
PROBE = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
best = native.usable_kernel_sets()[0]
print(best, native.measure_read_bandwidth(best, 2, 1) > 0)
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
@pytest.mark.parametrize(("cpu", "best"), [("Nehalem", "portable"), ("Haswell,check=off", "avx2")])
def test_the_extension_loads(cpu, best):
    from tokenmill.backends.cpu import _native

    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", PROBE, _native.__file__]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{best} True\n"
