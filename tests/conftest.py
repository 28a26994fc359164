import collections
import gc
import importlib

import pytest
import torch
from hypothesis import HealthCheck, settings
from launching import NO_SIMULATED_DEVICE, can_simulate

from memfit.analysis.bench import Bench
from memfit.device import backend_of
from memfit.runtime.native.extension import extension

CUDA = torch.device("cuda")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="run slow tests, and sweeps in full")
    parser.addoption("--device", default="cpu", help="where tests make tensors: cuda, sim, ...")


def pytest_configure(config):
    if config.getoption("device") == "sim" and can_simulate():
        importlib.import_module("simulated")
    # For property tests whose examples take seconds each.
    count = 25 if config.getoption("everything") else 6
    settings.register_profile("costly", max_examples=count, suppress_health_check=list(HealthCheck))


def pytest_runtest_setup(item):
    if item.config.getoption("device") == "sim" and not can_simulate():
        pytest.skip(NO_SIMULATED_DEVICE)
    if item.get_closest_marker("slow") and not item.config.getoption("everything"):
        pytest.skip("`make sweep` runs it")
    if item.config.getoption("device") != "cpu" and (mark := item.get_closest_marker("cpu_only")):
        pytest.skip(*mark.args)
    if item.config.getoption("device") == "cpu" and item.get_closest_marker("accelerator_only"):
        pytest.skip("it needs --device sim, or a real accelerator")
    if item.get_closest_marker("needs_follower") and extension() is None:
        pytest.skip("it needs the native follower")
    # The meter collects before each reading, and need not visit all that was imported or compiled.
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """The counts for docs/compatibility.md."""
    verdicts = collections.defaultdict(collections.Counter)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("skipped"):
        if counts := dict(getattr(report, "user_properties", ())).get("verdicts"):
            verdicts[report.head_line.partition("[")[0]].update(counts, cases=1)
    for test, counts in verdicts.items():
        terminalreporter.write_line(f"{test}: {dict(counts)}")


@pytest.fixture
def everything(request):
    return request.config.getoption("everything")


@pytest.fixture(autouse=True, scope="session")
def _device(request):
    if (device := request.config.getoption("device")) != "cpu":
        torch.set_num_threads(1)  # before the device's backward thread starts, and takes its count
        torch.set_default_device(device)
        torch.backends.cudnn.deterministic = True
        # The device's backward thread starts now, and not in whichever test comes first.
        torch.nn.Linear(8, 8)(torch.ones(8, 8, requires_grad=True)).sum().backward()


@pytest.fixture(autouse=True)
def _own_workspaces(request):
    """cuBLAS takes up to 32 MiB for good for each thread and stream that any test has used."""
    if request.config.getoption("device").startswith("cuda"):
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        backend_of(CUDA).take_lasting_workspaces(CUDA)


@pytest.fixture
def device():
    """The one under test, for tests that move their tensors there. It is then not the default.

    A default device is a mode that runs Python around each op, which most programs do not have.
    """
    device = torch.get_default_device()
    torch.set_default_device(None)
    yield device
    torch.set_default_device(None if device.type == "cpu" else device)


@pytest.fixture(autouse=True)
def _repeatable():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _usual_heap(monkeypatch):
    """A test that feigns short memory must not slow the allocator for all later ones."""
    monkeypatch.setattr("memfit.device.allocator._glibc", lambda: None)


@pytest.fixture(autouse=True)
def prices(monkeypatch):
    """Seconds for each byte that a kernel holds, in place of the clock's, so that plans repeat."""
    table, measured, once = {"dear": 4e-10, "cheap": 1e-10, "once": 1e-5}, Bench.cost, Bench.once

    def priced(bench, key, prepare, device):
        cost = measured(bench, key, prepare, device)
        name = str(key[0] if isinstance(key, tuple) else key).lower()
        kind = "dear" if any(part in name for part in ("mm", "conv", "bernoulli")) else "cheap"
        return cost and cost._replace(seconds=1e-5 + table[kind] * cost.footprint, slack=0.0)

    def priced_once(*args):
        return once(*args)._replace(seconds=table["once"], slack=0.0)

    monkeypatch.setattr(Bench, "cost", priced)
    monkeypatch.setattr(Bench, "once", priced_once)
    monkeypatch.setattr(Bench, "view_seconds", lambda _: 1e-4 / 64)
    return table
