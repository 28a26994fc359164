import pytest
import torch
from oracle import allocated, measured

from memfit.device.host_memory import available_bytes
from memfit.device.peak import peak_bytes


def two_temporaries():
    return torch.cat([torch.ones(1000)] * 2)[:10].sin().add_(1)


def test_peak_agrees_with_the_profiler():
    device, expected = torch.get_default_device(), allocated(4000) + allocated(8000)
    assert peak_bytes(two_temporaries, device) == measured(two_temporaries)[1] == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8_192_000),
        (
            {
                "proc/self/cgroup": "0::/job/task",
                "sys/fs/cgroup/job/task/memory.max": "max",
                "sys/fs/cgroup/job/task/memory.current": "100",
                "sys/fs/cgroup/job/memory.max": "5000",
                "sys/fs/cgroup/job/memory.current": "3000",
                "sys/fs/cgroup/job/memory.stat": "anon 5\ninactive_file 400",
            },
            2400,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/\n2:memory:/docker/abc",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
            },
            8000,
        ),
        (
            {
                "proc/self/limits": "Max data size  unlimited\nMax address space  4096  8192",
                "proc/self/status": "VmSize:\t 1 kB\nVmData:\t 1 kB",
            },
            3072,
        ),
    ],
    ids=["host", "cgroup v2", "cgroup v1", "ulimit"],
)
def test_the_tightest_limit_is_what_is_available(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:  8000 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_bytes(tmp_path) == expected
