import pytest

from tokenmill.core import resources


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_CPUS", tmp_path)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(12), raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return write


def hyperthreads(siblings_of):
    return {f"cpu{cpu}/topology/thread_siblings_list": siblings_of(cpu) for cpu in range(12)}


V1 = {"own": "4:cpu,cpuacct:/\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 12),
        (hyperthreads(lambda cpu: f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}"), 6),
        (hyperthreads(lambda cpu: f"{cpu},{cpu + 16}"), 12),
        ({"own": "0::/a/b\n", "a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ({"own": "0::/\n", "cpu.max": "20000 100000"}, 1),
        (V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        (V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 12),
    ],
)
def test_cores_respect_affinity_and_quotas(cgroups, files, cores):
    cgroups(files)
    assert resources.usable_cores() == cores


def test_memory_respects_a_limit(cgroups):
    cgroups({"own": "0::/a\n", "a/memory.max": "max"})
    assert resources.available_memory_bytes() > 0
    cgroups({"memory.max": "4096"})
    assert resources.available_memory_bytes() == 0


def test_total_memory_respects_a_limit_on_the_process(cgroups, monkeypatch):
    assert resources.total_memory_bytes() > 4096
    monkeypatch.setattr("resource.getrlimit", lambda kind: (4096, -1))
    assert resources.total_memory_bytes() == 4096
