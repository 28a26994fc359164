import collections
import itertools

import pytest
import torch
from oracle import measured

from memfit.analysis import bench as benches
from memfit.analysis.bench import Bench, Kernel
from memfit.device.backends import CpuBackend

CPU = torch.device("cpu")


def two_temporaries():
    return torch.cat([torch.ones(1000)] * 2)[:10].sin().add_(1)


@pytest.mark.cpu_only("only on the CPU is the meter a profiler")
@pytest.mark.cpu_only("the meter must be a profiler")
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


@pytest.fixture
def runs_after(monkeypatch):
    """Ask a bench for kernels of given seconds, and count how often each has run so far."""
    runs, durations = collections.Counter(), []
    monkeypatch.setattr(benches, "_cache", collections.OrderedDict())
    monkeypatch.setattr(benches, "_view_seconds", lambda: 1e-6)
    monkeypatch.setattr(benches, "busy_seconds", lambda run, _: run() or durations[-1])

    def ask(bench, seconds):
        durations.append(seconds)
        bench.cost(seconds, lambda: Kernel(lambda: runs.update([seconds]), 0), CPU)
        return runs[seconds]

    return ask


def test_a_quick_measurement_does_not_stand_in_for_a_thorough_one(runs_after):
    for quick, count in [(True, 1), (False, 6), (True, 6), (False, 6)]:
        with Bench(quick) as bench:
            assert runs_after(bench, 1e-6) == count


def test_a_long_kernel_runs_once_unless_it_is_repeated(runs_after):
    with Bench() as bench:
        assert [runs_after(bench, 1.0) for _ in range(3)] == [1, 2, 2]


def test_a_kernel_that_grew_the_heap_is_timed_again(runs_after, monkeypatch):
    monkeypatch.setattr(benches.host_memory, "page_faults", itertools.count(step=10**5).__next__)
    with Bench() as bench:
        assert runs_after(bench, 1.0) == 2


def test_running_out_of_memory_is_raised_and_not_remembered():
    sizes = [2**60, 1000]

    def prepare():
        size = sizes.pop(0)
        return Kernel(lambda: torch.ones(size).sum(), 0)

    with Bench() as bench, pytest.raises(RuntimeError, match="allocate"):
        bench.cost(prepare, prepare, CPU)
    with Bench() as bench:
        assert bench.cost(prepare, prepare, CPU).workspace == 4000


class Queue:
    """A clock, and a device on it whose kernels run one after another while the host goes on."""

    def __init__(self, launch, kernel):
        self.launch, self.kernel, self.now, self.busy_until = launch, kernel, 0, 0

    def perf_counter(self):
        return self.now

    def run(self):
        self.now += self.launch
        self.busy_until = max(self.busy_until, self.now) + self.kernel

    def wait(self, _):
        self.now = max(self.now, self.busy_until) + 1000


@pytest.mark.parametrize(("launch", "kernel", "slack"), [(5, 80, 75), (5, 2, 0), (5, 5, 0)])
def test_a_queued_kernel_costs_the_longer_of_launch_and_run(monkeypatch, launch, kernel, slack):
    queue = Queue(launch, kernel)
    monkeypatch.setattr(benches, "time", queue)
    monkeypatch.setattr(CpuBackend, "synchronize", queue.wait)
    cost = benches._on_accelerator(lambda: Kernel(queue.run, 0), CPU)
    assert (cost.seconds, cost.slack) == (max(launch, kernel), slack)
    for python in (0, 30, 100):
        assert cost.seconds + cost.added_by(python) == max(launch + python, kernel)
