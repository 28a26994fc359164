"""A pass that is cut short leaves torch as it was, and another one is right or refuses."""

import itertools
import random
import sys

import pytest
import torch
from couplings import additive, affine, images
from oracle import assert_identical, loss_of, snapshot
from switches import SWITCHED

import memfit
from memfit.ops import settings


def interrupt_at(count):
    """A signal is handled as a function starts, or as a built-in one returns."""
    events = itertools.count(1)

    def watch(frame, event, _):
        if event in ("call", "c_return") and next(events) == count:
            raise KeyboardInterrupt

    return watch, events


@pytest.fixture
def backward_on_this_thread():
    """An accelerator's own thread would not be interrupted."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def state_of_torch():
    return (
        settings.current(settings.group_for_modules(frozenset({"cpu"}))),
        torch._C._len_torch_function_stack(),
        memfit._torch.saved_tensor_hooks_are_set(),
        torch.is_grad_enabled(),
        torch.is_autocast_cache_enabled(),
    )


def state_of(model):
    tables = [(vars(m), m._parameters, m._buffers) for block in model for m in block.modules()]
    return (
        [[(name, id(value)) for name, value in table.items()] for own in tables for table in own],
        [weight.requires_grad for weight in model.parameters()],
        state_of_torch(),
        random.getstate(),
        torch.get_rng_state().tolist(),
        [buffer.tolist() for buffer in model.buffers()],
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_forward_pass(device):
    model, x = additive(1).eval().to(device), images().to(device).requires_grad_()
    before = state_of_torch()
    expected = snapshot(torch.autograd.grad(loss_of(model(x)), x))

    def interrupted(count):
        watch, events = interrupt_at(count)
        try:
            sys.setprofile(watch)
            model(x)
        except KeyboardInterrupt:
            sys.setprofile(None)
            assert state_of_torch() == before  # while the traceback is alive, as in a notebook
        sys.setprofile(None)
        return next(events)

    for count in range(1, interrupted(0), 7):
        interrupted(count)
    assert_identical(snapshot(torch.autograd.grad(loss_of(model(x)), x)), expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("build", [lambda: additive(1), lambda: affine(1, keep_every=1)])
@pytest.mark.usefixtures("backward_on_this_thread")
def test_ctrl_c_anywhere_in_a_backward_pass(build, device):
    model, x = build().to(device), images().to(device).requires_grad_()

    def interrupted(count):
        torch.manual_seed(1)
        with SWITCHED["mkldnn"](), torch.device(x.device):
            loss = loss_of(model.train().requires_grad_(True)(x))
        before, (watch, events) = state_of(model.eval().requires_grad_(False)), interrupt_at(count)
        try:
            sys.setprofile(watch)
            torch.autograd.grad(loss, x, retain_graph=True)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert state_of(model) == before
        return snapshot(torch.autograd.grad(loss, x)), next(events)

    expected, total = interrupted(0)
    counts, refusals = range(1, total, total // 60), []
    for count in counts:
        try:
            assert_identical(interrupted(count)[0], expected)
        except memfit.MemfitError as error:
            refusals.append(str(error))
    assert all("interrupted" in message for message in refusals)
    assert len(refusals) < len(counts) / 3


def test_a_branch_that_fails_once_in_backward():
    model, x, failures = additive(), images().requires_grad_(), iter([False, True])

    def fail(*_):
        if next(failures, False):
            raise MemoryError

    model.eval()
    expected = torch.autograd.grad(loss_of(model(x)), x)
    model[1].f[2].register_forward_hook(fail)
    loss = loss_of(model(x))
    with pytest.raises(MemoryError):
        torch.autograd.grad(loss, x, retain_graph=True)
    assert_identical(snapshot(torch.autograd.grad(loss, x)), snapshot(expected))
