"""Every vector kernel set that this processor can run, on the same workloads."""

import asyncio

from rich.progress import Progress

from benchmarks.common import MODEL, PEER_FORMATS, describe_machine, table
from tokenmill.backends.cpu import _native
from tokenmill.cli.bench.local import serve_locally
from tokenmill.cli.bench.run import Plan, run_bench
from tokenmill.cli.bench.workloads import CROWD, PREFILL, SOLO
from tokenmill.core.config import ModelConfig

_PLAN = Plan(workloads=[SOLO.name, PREFILL.name, CROWD.name], num_repeats=1)


def rates(kernel_set: str, quantization: str) -> str:
    settings = {"kernels": kernel_set, "quantization": quantization, "speculation": "off"}
    with serve_locally(ModelConfig.from_keywords(MODEL, settings)) as server:
        report = asyncio.run(run_bench(server, _PLAN, Progress(disable=True)))
    return " / ".join(f"{result.tokens_per_s:.0f}" for result in report.results)


if __name__ == "__main__":
    names = [name for name in _native.usable_kernel_sets() if name not in ("portable", "emulated")]
    rows = [[f"`{name}`", *(rates(name, format) for format in PEER_FORMATS)] for name in names]
    print(table([f"Tokens/s, {' / '.join(_PLAN.workloads)}", *PEER_FORMATS], rows))
    print(f"\nOne run on {describe_machine()}.")
