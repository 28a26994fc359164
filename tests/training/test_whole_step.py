"""`memory=` holds for all of a loop, from its first step, or the error says what would."""

import pickle
import re
from functools import partial

import pytest
import torch
from accelerators import DWARFED, capacity, is_real, skip_if_real
from meter import MIB, peak_bytes
from oracle import assert_bytes, assert_identical, rows, tower
from stepping import already_held, batch_loss, layers, refusal_of, steps, weight_bytes, whole_run
from torch import nn, optim
from torch.optim.optimizer import _global_optimizer_pre_hooks

import memfit
from memfit.runner import limits
from memfit.training.wrappers import runner_of
from memfit.utils.units import parse_bytes

WIDTH, DEPTH, ROWS = 128, 24, 256
WEIGHTS = DEPTH * WIDTH * (WIDTH + 1) * 4
"""The activations take twice as much."""
loss = partial(batch_loss, rows=ROWS, width=WIDTH)


def usual(model, optimizer):
    loss(model).backward()
    optimizer.step()
    optimizer.zero_grad()


def accumulating(model, optimizer):
    loss(model).backward()
    usual(model, optimizer)


def clearing_late(model, optimizer):
    value = loss(model)
    optimizer.zero_grad()
    value.backward()
    optimizer.step()


def zeroing(model, optimizer):
    loss(model).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def at_other_sizes(model, optimizer):
    for count in ROWS - 40, ROWS + 30, ROWS:
        loss(model, rows=count).backward()
        optimizer.step()
        optimizer.zero_grad()


def loop(memory=None, step=usual, kind=optim.AdamW, count=3, **step_options):
    held, model = already_held(), layers(WIDTH, DEPTH)
    if memory:
        memfit.optimize(model, memory=int(memory) + held)
    optimizer = kind(model.parameters())
    if step_options:
        memfit.optimize_step(optimizer, **step_options)
    for _ in range(count):
        step(model, optimizer)
    return model.state_dict()


def assert_holds(memory, plain, fitted):
    expected, plain_peak = whole_run(plain)
    actual, peak = whole_run(fitted)
    assert_identical(actual, expected)
    assert_bytes(peak, memory, "the peak")
    assert plain_peak > memory


@pytest.mark.parametrize(
    ("multiple", "step", "options"),
    [
        (4.5, usual, {}),
        (4.9, accumulating, {}),
        (4.9, clearing_late, {}),
        (4.9, zeroing, {}),
        (4.7, at_other_sizes, {}),
        (3.9, usual, {"in_backward": True}),
        (3.9, zeroing, {"in_backward": True}),
        (2.7, usual, {"offload": ...}),
        (2.1, clearing_late, {"in_backward": True, "offload": ...}),
    ],
)
@pytest.mark.filterwarnings("error:memfit")
def test_memory_holds(multiple, step, options, tmp_path):
    options = {name: tmp_path if value is ... else value for name, value in options.items()}
    memory, run = (
        multiple * WEIGHTS,
        partial(loop, step=step, kind=partial(optim.AdamW, foreach=False)),
    )
    assert_holds(memory, run, partial(run, memory, **options))


def test_a_function_with_an_optimizer_that_comes_later_and_outputs_that_are_held():
    def run(memory=None):
        held, model, teacher = already_held(), layers(WIDTH, DEPTH), layers(WIDTH, DEPTH // 2)
        teacher.requires_grad_(False)

        def call(x):
            return model(teacher(x))

        call = memfit.optimize(call, memory=int(memory) + held) if memory else call
        optimizer = None
        for _ in range(3):
            output = call(torch.randn(ROWS, WIDTH))
            output.square().mean().backward()
            optimizer = optimizer or optim.AdamW(model.parameters(), foreach=False)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_holds(5.2 * WEIGHTS, run, partial(run, 5.2 * WEIGHTS))


def test_calls_before_one_backward_pass_come_to_share_the_memory():
    def step():
        (loss(model) + loss(model)).backward()
        model.zero_grad()

    held, model = already_held(), layers(WIDTH, DEPTH)
    memfit.optimize(model, memory=4 * WEIGHTS + held)
    assert max(peak_bytes(step) for _ in range(4)) <= 3 * WEIGHTS


@pytest.mark.parametrize("foreach", [False, True])
def test_each_size_that_the_error_names_works(foreach, tmp_path):
    skip_if_real(DWARFED)
    run, held = partial(loop, kind=partial(optim.AdamW, foreach=foreach)), already_held()
    error = refusal_of(partial(run, 2048))
    least, text = error.minimum_bytes, str(error)
    assert f"memory={least}" in text
    assert sum(error.parts.values()) == least
    assert error.parts["optimizer_state"] == pytest.approx(2 * WEIGHTS, rel=0.01)
    assert error.parts["gradients"] >= 0.9 * WEIGHTS
    assert error.modules["3.0"] >= 0.7 * 4 * WEIGHTS / DEPTH
    assert "*.0 (" in text
    assert pickle.loads(pickle.dumps(error)).parts == error.parts
    assert whole_run(partial(run, least - held))[1] <= least - held
    refusal_of(partial(run, 0.98 * (least - held)))

    remedies = re.findall(r"optimize_step\(optimizer(.*?)\) would need ([\d.]+ \w+)", text)
    assert len(remedies) == 2 + foreach
    for arguments, size in remedies:
        memory = parse_bytes(size) + 0.05 * MIB - held  # it is rounded
        options = {
            "in_backward": "in_backward" in arguments,
            "offload": "offload" in arguments and tmp_path,
        }
        assert whole_run(partial(run, memory, **options))[1] <= memory


def test_the_error_of_a_budget_has_the_kinds_of_a_profile():
    model = tower()
    kinds = memfit.profile(model, rows()).breakdown.keys() - {"parameters", "buffers"}
    error = refusal_of(lambda: memfit.optimize(model, budget=2048)(rows()))
    assert error.parts.keys() == kinds
    assert sum(error.parts.values()) == error.minimum_bytes
    assert 0.8 * error.minimum_bytes <= sum(error.modules.values()) <= error.minimum_bytes
    assert error.modules.keys() <= dict(model.named_modules()).keys()
    size = parse_bytes(re.search(r"smaller batch.*? need ([\d.]+ \w+)", str(error))[1])
    halved = refusal_of(lambda: model(rows()[:512]))
    assert size == pytest.approx(halved.minimum_bytes, rel=0.15)


def test_calling_optimize_step_after_the_error_is_enough():
    held, model = already_held(), layers(WIDTH, DEPTH)
    optimizer = optim.AdamW(model.parameters(), foreach=True)
    memfit.optimize(model, memory=int(4.75 * WEIGHTS) + held)
    assert "in the optimizer" in str(refusal_of(lambda: loss(model)))
    usual(model, memfit.optimize_step(optimizer))


def stepping_in_hooks(model, on_nodes):
    """Returns what must stay alive."""

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {p: optim.AdamW([p], foreach=False) for p in model.parameters()}
    nodes = {p: torch.autograd.graph.get_gradient_edge(p).node for p in optimizers if on_nodes}
    for p in optimizers:
        if on_nodes:
            nodes[p].register_hook(lambda *_, p=p: step(p))
        else:
            p.register_post_accumulate_grad_hook(step)
    return nodes


@pytest.mark.parametrize("on_nodes", [False, True])
@pytest.mark.parametrize("name", ["memory", "budget"])
def test_optimizers_in_hooks_of_the_users(name, on_nodes):
    def run(limit=None):
        held, model = already_held(), layers(WIDTH, DEPTH)
        alive = stepping_in_hooks(model, on_nodes)
        call = partial(loss, model)
        if limit:
            size = limit + held if name == "memory" else limit - 3.01 * WEIGHTS
            call = memfit.optimize(call, **{name: int(size)})
        for _ in range(3):
            call().backward()
        return model.state_dict(), len(alive)

    assert_holds(4 * WEIGHTS, run, partial(run, 4 * WEIGHTS))


def test_hooks_that_only_look_are_not_taken_to_free():
    model = layers(WIDTH, DEPTH)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: None)
    call = memfit.optimize(lambda: loss(model), budget=int(1.5 * WEIGHTS))
    for _ in range(2):
        model.zero_grad()
        assert peak_bytes(lambda: call().backward()) <= 1.5 * WEIGHTS
    call = memfit.optimize(call, budget=int(0.9 * WEIGHTS))
    assert refusal_of(lambda: call().backward()).minimum_bytes > WEIGHTS


def test_a_budget_counts_on_gradients_that_are_freed_in_backward():
    model, budget = layers(WIDTH, DEPTH), int(0.85 * WEIGHTS)
    optimizer = memfit.optimize_step(optim.SGD(model.parameters()), in_backward=True)
    call = memfit.optimize(lambda: loss(model), budget=budget)
    assert (
        peak_bytes(lambda: [usual(lambda _: call(), optimizer) for _ in range(3)])
        <= budget + ROWS * WIDTH * 4 + 4096
    )


def test_auto_leaves_room_for_state_that_is_not_there_yet(monkeypatch):
    monkeypatch.setattr(limits, "available_bytes", lambda device: int(3.7 * WEIGHTS))
    model = memfit.optimize(layers(WIDTH, DEPTH), budget="auto")
    optimizer = optim.AdamW(model.parameters())
    loss(model).backward()
    assert memfit.report(model).planned_bytes <= 0.85 * 1.7 * WEIGHTS
    assert not optimizer.state


def test_max_batch_size_with_an_optimizer():
    def largest(multiple, **step_options):
        held, model = already_held(), layers(WIDTH, 8)
        optimizer, memory = optim.AdamW(model.parameters()), int(multiple * weight_bytes(model))
        if step_options:
            memfit.optimize_step(optimizer, **step_options)
        batch = lambda n: torch.randn(n, WIDTH)  # noqa: E731
        count = memfit.max_batch_size(model, batch, memory + held, optimizer=optimizer)
        assert not optimizer.state

        def step():
            model(batch(count)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        peak = weight_bytes(model) + peak_bytes(lambda: [step() for _ in range(2)])
        assert 0.9 * memory <= peak <= memory
        return count

    assert largest(6, in_backward=True) >= largest(6) * 0.7
    assert largest(3.8, in_backward=True)
    with pytest.raises(memfit.BudgetError, match="optimize_step"):
        largest(3.8)
    other = optim.SGD(nn.Linear(2, 2).parameters())
    with pytest.raises(memfit.MemfitError, match="none of the parameters"):
        memfit.max_batch_size(tower(depth=1), lambda n: torch.randn(n, 64), "1GiB", optimizer=other)


@pytest.mark.parametrize(
    "given", ["min", "auto", 0.5, "50%", 24, "24", -1, float("nan"), True, [1]]
)
def test_memory_is_a_size(given):
    with pytest.raises((TypeError, ValueError), match="24GiB"):
        memfit.optimize(tower(depth=1), memory=given)


def test_memory_is_stored_and_undone_like_a_budget():
    with pytest.raises(ValueError, match="either budget"):
        memfit.optimize(tower(depth=1), memory="1GiB", budget="min")
    model = pickle.loads(pickle.dumps(memfit.optimize(tower(depth=1), memory=" 1.5 gb")))
    assert (
        runner_of(model).settings
        == runner_of(memfit.optimize(tower(depth=1), memory=1.5e9)).settings
    )
    model(rows()).sum().backward()
    assert _global_optimizer_pre_hooks
    memfit.restore(model)
    assert not _global_optimizer_pre_hooks


@pytest.mark.accelerator_only
@pytest.mark.parametrize(
    ("multiple", "options"),
    [(5, {}), (4.4, {"in_backward": True}), (2.6, {"in_backward": True, "offload": True})],
)
def test_memory_may_be_all_that_the_device_has(multiple, options):
    model = layers(640, 16)
    memory = int(multiple * weight_bytes(model)) + 20 * MIB
    held = already_held() - weight_bytes(model)
    optimizer = memfit.optimize_step(optim.AdamW(model.parameters()), **options)
    memfit.optimize(model, memory=memory + held)
    with capacity(memory + held, torch.get_default_device()):
        for _ in range(3):
            batch_loss(model, 1024, 640).backward()
            optimizer.step()
            optimizer.zero_grad()
    report = memfit.report(model)
    # A plan allows each of a real card's many workspaces to be a block that is too large.
    assert (report.measured_bytes if is_real() else report.planned_bytes) < report.plain_bytes


@pytest.mark.accelerator_only
def test_state_that_is_made_in_backward_leaves_no_gaps_in_the_cache():
    skip_if_real(DWARFED)

    def loop(in_backward):
        model = layers(768, 24)
        optimizer = optim.AdamW(model.parameters())
        if in_backward:
            memfit.optimize_step(optimizer, in_backward=True)
            memfit.optimize(model, memory=5 * weight_bytes(model) + already_held())
        result = steps(model, optimizer, 2, partial(batch_loss, rows=512, width=768))
        already_held()
        torch.accelerator.empty_cache()
        return result, torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()

    torch.manual_seed(0)
    expected, _ = loop(False)
    torch.manual_seed(0)
    actual, gaps = loop(True)
    assert_identical(actual, expected)
    assert gaps < 40 * MIB
