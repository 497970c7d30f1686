import pytest

from control_plane.machine import available_memory_bytes, usable_cores

V2 = {"proc/self/cgroup": "0::/pod/app\n", "sys/fs/cgroup/pod/app/memory.max": "max"}
V1 = {"proc/self/cgroup": "4:memory:/hidden/by/the/container\n2:cpu,cpuacct:/\n"}


def fake_root(tmp_path, files):
    for name, text in {"proc/meminfo": "MemTotal: 99999 kB\nMemAvailable:   8000 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (V2, 8_192_000),
        (
            V2
            | {"sys/fs/cgroup/pod/memory.max": "5000", "sys/fs/cgroup/pod/memory.current": "3000"}
            | {"sys/fs/cgroup/pod/memory.stat": "active_file 7\ninactive_file 500\n"},
            2500,
        ),
        (
            V1
            | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "900"}
            | {"sys/fs/cgroup/memory/memory.usage_in_bytes": "100"},
            800,
        ),
    ],
)
def test_memory_is_the_least_that_any_group_allows(tmp_path, files, expected):
    assert available_memory_bytes(fake_root(tmp_path, files)) == expected


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"sys/fs/cgroup/pod/cpu.max": "50000 100000"},
        V1
        | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_a_cpu_quota_limits_the_cores(tmp_path, files):
    assert usable_cores(fake_root(tmp_path, files)) == 1
