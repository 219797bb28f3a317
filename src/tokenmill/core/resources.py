"""The cores and memory that this process may use, inside a container too."""

import ctypes
import gc
import math
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """Physical cores, within the affinity mask and the CPU quota."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len({_core_of(cpu) for cpu in os.sched_getaffinity(0)}))
    for folder in _cgroup_folders("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota_us, period_us]:
                counts.append(max(1, math.floor(quota_us / period_us)))
    return min(counts)


def available_memory_bytes() -> int:
    """What can still be allocated without swapping or passing a memory limit."""
    amounts = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        # A group's own usage counts file pages that it would give up, so count only this process.
        for limit_bytes in _numbers(folder, "memory.max", "memory.limit_in_bytes"):
            amounts.append(max(0, limit_bytes - psutil.Process().memory_info().rss))
    return min(amounts)


def total_memory_bytes() -> int:
    """The machine's, or the limit of its container or of this process."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [n for folder in _cgroup_folders("memory") for n in _numbers(folder, *names)]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([psutil.virtual_memory().total, *set(limits) - {resource.RLIM_INFINITY}])


def return_freed_memory() -> None:
    """Collects garbage, also among what start-up froze, and hands the heap's free pages back."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def format_bytes(num_bytes: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if num_bytes >= size:
            return f"{num_bytes / size:.1f} {unit}"
    return f"{num_bytes / 2**10:.1f} KiB"


def _core_of(cpu: int) -> str:
    """The same for all hyperthreads of one core."""
    siblings = _CPUS / f"cpu{cpu}/topology/thread_siblings_list"
    return siblings.read_text() if siblings.exists() else str(cpu)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, whose limits apply too."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / level for level in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in whichever files exist. "max" and -1 mean no limit, and are left out."""
    files = [folder / name for name in names if (folder / name).exists()]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
