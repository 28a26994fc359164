"""Offloaded state leaves the device, and survives a full disk and an interrupt."""

import contextlib
import resource
from functools import partial

import pytest
import torch
from accelerators import simulation, waits_in
from oracle import assert_identical, held_bytes
from stepping import batch_loss, layers, on_host, same_as_plain_step, steps, weight_bytes
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode

import memfit

wide_loss = partial(batch_loss, width=128)


def test_the_state_is_in_files_until_it_is_restored(tmp_path):
    model, folder = layers(128, 8), tmp_path / "new" / "a folder"
    optimizer = memfit.optimize_step(optim.Adam(model.parameters()), offload=str(folder))
    assert held_bytes(lambda: steps(model, optimizer, 2, wide_loss)) < 0.02 * weight_bytes(model)
    for _ in range(3):
        optimizer.load_state_dict(
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, optimizer.state_dict())
        )
    on_disk = sum(file.stat().st_size for file in folder.iterdir())
    assert 2 <= on_disk / weight_bytes(model) < 3
    memfit.restore(optimizer)
    assert not list(folder.iterdir())


@contextlib.contextmanager
def full_disk():
    """No file may grow."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_full_disk_loses_nothing(in_backward, tmp_path):
    def loop(change):
        optimizer = change(optim.Adam((model := layers()).parameters()))
        refused = pytest.raises(memfit.MemfitError, match="step is complete")
        with refused if "step" in vars(optimizer) else contextlib.nullcontext(), full_disk():
            steps(model, optimizer, 1)
        optimizer.zero_grad()
        assert not list(tmp_path.iterdir())
        return steps(model, optimizer), bool(list(tmp_path.iterdir())) == (
            "step" in vars(optimizer)
        )

    same_as_plain_step(loop, in_backward=in_backward, offload=tmp_path)


def test_an_interrupt_at_any_op_leaves_each_tensor_as_before_or_after_the_step(tmp_path):
    class Interrupting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            del countdown[-1:]
            if len(countdown) == 1:
                raise KeyboardInterrupt
            return func(*args, **(kwargs or {}))

    def after(interrupted_at):
        torch.manual_seed(0)
        model = layers(depth=2)
        optimizer = optim.Adam(model.parameters())
        before = steps(model, memfit.optimize_step(optimizer, offload=tmp_path), 1)[1]["state"]
        batch_loss(model).backward()
        countdown[:] = range(interrupted_at)
        with contextlib.suppress(KeyboardInterrupt), Interrupting():
            optimizer.step()
        found = on_host(optimizer.state_dict())
        assert found["param_groups"][0]["params"] == dict(enumerate(range(4)))
        optimizer.zero_grad()
        steps(model, optimizer, 1)
        return before, found["state"]

    countdown = []
    before, whole = after(0)
    for at in range(2, 70):
        state = after(at)[1]
        assert_identical(list(state), list(whole))
        for key, entry in state.items():
            assert any(torch.equal(entry["exp_avg"], s[key]["exp_avg"]) for s in (before, whole))


@pytest.mark.accelerator_only
@pytest.mark.parametrize("in_backward", [False, True])
def test_pinned_state_is_fetched_on_a_side_stream(in_backward):
    model, device = layers(128, 8), torch.get_default_device()
    optimizer = optim.SGD(model.parameters(), momentum=0.9)
    memfit.optimize_step(optimizer, in_backward=in_backward, offload=True)

    def step():
        wide_loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    assert all(entry["momentum_buffer"].is_pinned() for entry in optimizer.state.values())
    assert waits_in(step, device) <= 1
    before = simulation().launches(side=True)
    step()
    assert simulation().launches(side=True) - before >= 14
