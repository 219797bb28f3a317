import argparse
import functools
import sys
from collections.abc import Sequence

from benchmarks.common import table
from benchmarks.gpu.workloads import TINY, WORKLOADS, Sizes, Workloads
from tokenmill.backends.cuda.availability import check_gpus
from tokenmill.core.errors import LoadError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measures the CUDA backend against its targets.")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--profile", action="store_true", help="Print each kernel's time too.")
    parser.add_argument("--tiny", action="store_true", help="Only show that everything runs.")
    options = parser.parse_args(arguments)
    try:
        check_gpus(1)
    except LoadError as error:
        parser.exit(1, f"{error}\n")

    show = functools.partial(print, file=sys.stderr) if options.profile else None
    workloads, rows = Workloads(TINY if options.tiny else Sizes(), show), []
    for name in options.only:
        for row in getattr(workloads, name)():
            print(*row, sep=": ", file=sys.stderr)
            rows.append(row)
    print(table(["Workload", "Measured", "Result", "Target"], rows))
    print(f"\n{workloads.gpu_name}; a copy moves {workloads.bytes_per_s / 1e9:,.0f} GB/s.")


if __name__ == "__main__":
    main()
