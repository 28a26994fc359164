"""Long runs, interrupts, and a hard limit on memory."""

import contextlib
import gc
import random
import signal
import subprocess
import sys
import timeit
from pathlib import Path

import pytest
import torch
from meter import settle
from oracle import WIDTH, assert_identical, backprop, loss_of, snapshot, tower
from torch import nn

import memfit
from memfit import _torch
from memfit.runtime.forward import inside_a_call

SOURCE = str(Path(memfit.__file__).parent)


def assert_nothing_is_switched_on():
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert not _torch.saved_tensor_hooks_are_set()
    assert not inside_a_call()
    assert torch.is_grad_enabled()


class Trap(nn.Module):
    """Raises in the forward or the backward pass, once it is set."""

    error, in_backward = None, False

    def spring(self, *_):
        if self.error:
            raise self.error

    def forward(self, x):
        x.register_hook(self.spring) if self.in_backward else self.spring()
        return x


def census():
    """The objects that the collector knows of, and the bytes of the storages among them."""
    settle(torch.get_default_device())
    objects = gc.get_objects()
    storages = {id(o): o.nbytes() for o in objects if type(o) is torch.UntypedStorage}
    tensors = sum(o.nbytes for o in objects if type(o) is torch.Tensor and _torch.is_ordinary(o))
    return len(objects), sum(storages.values()) + tensors


def test_two_thousand_troubled_steps_leave_memory_flat(monkeypatch):
    monkeypatch.setattr("memfit.runner.planning.cache.REMEMBERED", 6)  # so that plans come and go
    trap, dice, counts = Trap(), random.Random(0), []
    model = memfit.optimize(tower(nn.ReLU, depth=2).insert(1, trap), budget="min")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    gc.collect()
    gc.disable()
    try:
        for step in range(1, 2001):
            trap.error = dice.choice([None] * 8 + [ValueError, KeyboardInterrupt])
            trap.in_backward = dice.random() < 0.5
            with contextlib.suppress(ValueError, KeyboardInterrupt):
                loss = loss_of(model(torch.randn(dice.randrange(64, 128, 4), WIDTH)))
                if dice.random() < 0.9:
                    loss.backward()
                    optimizer.step()
            loss = None
            optimizer.zero_grad()
            assert_nothing_is_switched_on()
            if step % 500 == 0:
                counts.append(census())
    finally:
        gc.enable()
    (early_objects, early_bytes), (objects, nbytes) = counts[0], counts[-1]
    assert objects - early_objects < 1500  # less than one a step
    assert nbytes == early_bytes


class Interrupter:
    """Raises `KeyboardInterrupt` at the nth function call or return in memfit's code."""

    def __init__(self, countdown):
        self.countdown = countdown

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(SOURCE):
            self.countdown -= 1
            if self.countdown == 0:
                raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_an_interrupt_at_any_moment_leaves_the_next_step_right(earlier_steps):
    def interrupted_step(countdown):
        memfit.optimize(model, budget="min")
        for _ in range(earlier_steps):
            backprop(model, x)
        interrupter = Interrupter(countdown)
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupter)
            backprop(model, x)
        sys.setprofile(None)
        return -interrupter.countdown

    def gradients():
        model.zero_grad()
        backprop(model, x)
        return snapshot([parameter.grad for parameter in model.parameters()])

    model, x = tower(depth=2), torch.randn(64, WIDTH)
    expected = gradients()
    moments = [interrupted_step(0) for _ in range(2)][-1]
    for countdown in (*range(1, 60, 2), *random.Random(0).sample(range(moments), 60)):
        interrupted_step(countdown)
        assert_nothing_is_switched_on()
        assert_identical(gradients(), expected)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
def test_ctrl_c_is_never_swallowed():
    """Python drops what is raised in a weak reference's callback or a finalizer."""
    model = memfit.optimize(tower(lambda: nn.Sequential(nn.ReLU(), nn.Dropout()), 3), budget="min")
    x, dice, struck = torch.randn(64, WIDTH), random.Random(0), []

    def gradients():
        torch.manual_seed(0)
        return torch.autograd.grad(loss_of(model(x)), list(model.parameters()))

    def strike(*_):
        struck.append(True)
        raise KeyboardInterrupt

    expected, caught = snapshot(gradients()), 0
    seconds = timeit.timeit(gradients, number=3) / 3
    previous = signal.signal(signal.SIGALRM, strike)
    gc.disable()  # other tests' garbage has finalizers
    try:
        for _ in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, seconds))
                gradients()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                caught += 1
            assert_nothing_is_switched_on()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()
    assert caught == len(struck) > 0
    assert_identical(snapshot(gradients()), expected)


LATE = """
import threading, torch, memfit

def train():
    threading.main_thread().join()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
    memfit.optimize(model, budget="min")(torch.ones(64, 8)).sum().backward()
    print("trained")

threading.Thread(target=train).start()
"""


def test_training_in_a_thread_that_outlives_the_main_one():
    result = subprocess.run([sys.executable, "-c", LATE], capture_output=True, text=True)
    assert result.stdout == "trained\n", result.stderr


CAPPED = """
import resource, sys, torch, memfit
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(*(m for _ in range(200) for m in (nn.Linear(16, 16), nn.Tanh())))
x, optimizer = torch.randn(2**16, 16), torch.optim.SGD(model.parameters(), lr=0.01)
if sys.argv[1] == "optimized":
    memfit.optimize(model, budget="auto")
limit, field = {"data": (resource.RLIMIT_DATA, "VmData"), "all": (resource.RLIMIT_AS, "VmSize")}[
    sys.argv[2]
]
used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))
resource.setrlimit(limit, (1024 * used + 500 * 2**20,) * 2)  # the activations take 800 MiB
for _ in range(3):
    model(x).square().mean().backward()
    optimizer.step()
print("trained")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("limit", ["data", "all"])
@pytest.mark.slow
def test_auto_trains_under_a_cap_at_which_plain_pytorch_dies(limit):
    def child(how):
        command = [sys.executable, "-c", CAPPED, how, limit]
        return subprocess.run(command, capture_output=True, text=True)

    assert "allocate" in child("plain").stderr
    result = child("optimized")
    assert result.stdout == "trained\n", result.stderr
