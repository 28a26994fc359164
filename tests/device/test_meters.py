import pytest
import torch
from oracle import measured

from memfit.device.host_memory import available_bytes
from memfit.device.peak import peak_bytes
from memfit.training.analysis.bench import Bench, Kernel

CPU = torch.device("cpu")


def two_temporaries():
    return torch.cat([torch.ones(1000)] * 2)[:10].sin().add_(1)


def test_peak_agrees_with_the_profiler():
    assert peak_bytes(two_temporaries, CPU) == measured(two_temporaries)[1] == 12_000


@pytest.mark.parametrize(("burden", "seen"), [(0, 12_000), (10**6, 100)])
def test_a_kernel_is_measured_once_and_leaves_the_callers_profiler_running(burden, seen):
    prepared = []

    def prepare():
        prepared.append(1)
        return Kernel(two_temporaries, 0, len)

    def under_a_profiler():
        with Bench(burden=burden) as bench:
            costs = [bench.cost(prepare, prepare, CPU) for _ in range(2)]
        torch.empty(25)
        return costs

    (first, second), peak = measured(under_a_profiler)
    assert (first.workspace, first.description, peak) == (12_000 - 40, 10, seen)
    assert (second, len(prepared)) == (first, 2)  # once for its bytes and once for its time


def test_a_kernel_that_refuses_its_inputs_has_no_cost():
    def prepare():
        return Kernel(lambda: torch.linalg.cholesky(torch.zeros(2, 2)), 16)

    with Bench() as bench:
        assert bench.cost(prepare, prepare, CPU) is None


def test_a_quick_measurement_does_not_stand_in_for_a_thorough_one():
    prepared = []

    def prepare():
        prepared.append(1)
        return Kernel(two_temporaries, 0)

    for quick, count in [(True, 1), (False, 3), (True, 3), (False, 3)]:
        with Bench(quick) as bench:
            bench.cost(prepare, prepare, CPU)
        assert len(prepared) == count


def test_running_out_of_memory_is_raised_and_not_remembered():
    sizes = [2**60, 1000, 1000]

    def prepare():
        size = sizes.pop(0)
        return Kernel(lambda: torch.ones(size).sum(), 0)

    with Bench() as bench, pytest.raises(RuntimeError, match="allocate"):
        bench.cost(prepare, prepare, CPU)
    with Bench() as bench:
        assert bench.cost(prepare, prepare, CPU).workspace == 4000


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
