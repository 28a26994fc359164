"""The invariants of docs/architecture.md, by their numbers."""

import ast
import collections
import contextlib
import dataclasses
import gc
import random
import re
import weakref
from pathlib import Path

import pytest
import torch
from oracle import (
    ROWS,
    WIDTH,
    assert_identical,
    loss_of,
    op_counts,
    rows,
    snapshot,
    step_peak,
    tower,
)
from torch import nn

import memfit
from memfit.ops import settings
from memfit.plan import Plan, sqrt_n
from memfit.plan.schedule import REPLAY
from memfit.plan.simulator import Simulator
from memfit.plan.timeline import levels
from memfit.runtime.forward import current_hooks, inside_a_call
from memfit.runtime.state import Phase

SOURCE = Path(memfit.__file__).parent
TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}


def gradients(call, model, *args):
    return snapshot(torch.autograd.grad(loss_of(call(*args)), list(model.parameters())))


def states_of(model):
    """Weak references to the state of each later call, with its phase after the first block."""
    found = []

    def note(*_):
        state = current_hooks().state
        is_resized = state.follower and state.follower.native.is_resized
        found.append((weakref.ref(state), Phase.RESIZED if is_resized else state.phase))

    model[0].register_forward_hook(note)
    return found


def test_1_values_come_from_the_calls_own_tape():
    """Each call has the ops and shapes of the planned one, but other numbers and draws."""
    model = tower(nn.Dropout, depth=3)

    def scaled(x, scale):
        return model((x * scale).tanh())

    optimized = memfit.optimize(scaled, planner=lambda problem: Plan())
    for seed, scale in enumerate([2.0, 2.0, 2.0, 3.0, 0.0, -0.0, 2.0]):
        x, results = rows(), []
        for call in (optimized, scaled):
            torch.manual_seed(seed)
            results.append(gradients(call, model, x, scale))
        assert_identical(*results)
    assert memfit.report(optimized).plans_made == 1


def test_1_a_plan_is_immutable():
    model, plans = memfit.optimize(tower(depth=2), budget="min"), []
    model[0].register_forward_hook(lambda *_: plans.append(current_hooks().state.plan))
    for _ in range(3):
        model(rows()).sum().backward()
    assert plans[1] is plans[2]
    for field in dataclasses.fields(plans[1]):
        assert not isinstance(getattr(plans[1], field.name), list | dict | set)
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(plans[1], field.name, None)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_2_each_saved_tensor_can_be_served_at_any_moment(retain_graph):
    """Branches share what they are recomputed from, and backward takes them in any order."""
    dice, branches = random.Random(0), nn.ModuleList(tower(nn.ReLU, 2) for _ in range(4))

    def forward(x):
        shared = x.topk(WIDTH).values.index_put((torch.tensor([0]),), x[1]).tanh()
        shared.numpy()  # so that it must be saved
        return [loss_of(branch(shared.sin() * shared.requires_grad_())) for branch in branches]

    def any_plan(problem):
        values = range(len(problem.values))
        return Plan(
            frozenset(dice.sample(values, 6)), drops=dict.fromkeys(dice.sample(values, 9), 1)
        )

    def run(call, order):
        losses = call(x)
        weights = [list(branch.parameters()) for branch in branches]
        return [
            torch.autograd.grad(losses[i], weights[i], retain_graph=retain_graph) for i in order
        ]

    x = rows()
    for _ in range(4):
        optimized = memfit.optimize(forward, planner=any_plan)
        for _ in range(2):
            order = dice.sample(range(4), 4) * (1 + retain_graph)
            assert_identical(snapshot(run(optimized, order)), snapshot(run(forward, order)))


@pytest.mark.parametrize("change", [lambda t: t.data.add_(1), lambda t: t.detach().numpy().fill(1)])
def test_3_no_op_is_replayed_from_a_changed_input(change):
    model = memfit.optimize(tower(depth=2), planner=lambda problem: Plan())
    loss = loss_of(model(rows()))
    change(model[0].first.bias)  # plain PyTorch does not save it
    with pytest.raises(memfit.MemfitError, match="modified in place"):
        loss.backward()


def test_4_the_simulator_and_the_runtime_follow_one_schedule():
    model, x, simulators = tower(depth=9), rows(), []
    plainly = op_counts(model(x).sum().backward)

    def planner(problem):
        simulators.append(Simulator(problem))
        plan = sqrt_n(problem)
        return dataclasses.replace(plan, drops=dict.fromkeys(range(len(problem.values) // 2), 1))

    memfit.optimize(model, planner=planner)
    step_peak(model, x)
    assert step_peak(model, x) == pytest.approx(memfit.report(model).planned_bytes, rel=0.005)
    model.zero_grad()
    replayed = op_counts(model(x).sum().backward) - plainly
    simulator = simulators[-1]
    events = levels(simulator, simulator.choice_of(planner(simulator.problem)))
    simulated = sum(event.kind == REPLAY for event in events)
    assert replayed["addmm"] + replayed["gelu"] + replayed["add"] == simulated > 0


@pytest.mark.parametrize("with_backward", [False, True])
def test_5_a_calls_state_dies_with_its_graph_and_a_model_with_its_last_reference(with_backward):
    model = memfit.optimize(tower(nn.ReLU, 3), budget="min")
    states, weight = states_of(model), weakref.ref(model[0].first.weight)
    gc.disable()
    try:
        for _ in range(3):
            output = model(rows())
            assert states[-1][0]() is not None
            output.sum().backward() if with_backward else (output := None)
            assert states[-1][0]() is None
        del model, output
        assert weight() is None
    finally:
        gc.enable()


def state_of_torch():
    return (
        settings.current(settings.group_for_modules(frozenset(["cpu"]))),
        torch.is_grad_enabled(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch._C._autograd._saved_tensors_hooks_disable,
        str(torch._C._dispatch_tls_local_exclude_set()),
        inside_a_call(),
    )


@pytest.mark.parametrize("where", ["nowhere", "forward", "budget", "replay", "backward"])
def test_6_any_exit_leaves_torchs_state_as_it_was(where):
    class Interrupting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ == {"replay": "addmm", "backward": "mm"}.get(where):
                raise KeyboardInterrupt
            return func(*args, **(kwargs or {}))

    def forward(x):
        torch.set_num_threads(2)  # so that a replay has a setting to change
        x = model(x)
        torch.set_num_threads(1)
        if where == "forward":
            raise KeyboardInterrupt
        return x.sum()

    model, before = tower(depth=3), state_of_torch()
    optimized = memfit.optimize(forward, budget=1024 if where == "budget" else "min")
    ending = pytest.raises((KeyboardInterrupt, memfit.BudgetError))
    with contextlib.nullcontext() if where == "nowhere" else ending:
        loss = optimized(rows())
        with Interrupting():
            loss.backward()
    assert state_of_torch() == before


def test_7_only_the_device_package_names_a_device_type():
    allowed = re.compile(r"device/|cli/|_torch|rules/(triton_)?bits")
    named = [
        f"{name}:{node.lineno}"
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if not allowed.match(name)
        and isinstance(node, ast.Attribute | ast.Constant)
        and re.fullmatch(r"(is_)?(cpu|cuda|mps|xpu)", str(getattr(node, "attr", node.value)))
    ]
    assert not named


def test_7_only_the_torch_files_use_a_private_name():
    nodes = [(name, node) for name, tree in TREES.items() for node in ast.walk(tree)]
    own = {getattr(node, "name", None) for _, node in nodes} | {"_replace", "_asdict", "_getframe"}
    for _, node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            own.add(getattr(node, "attr", None) or getattr(node, "id", None))
    used = [(name, node.attr) for name, node in nodes if isinstance(node, ast.Attribute)]
    used += [
        (name, part)
        for name, node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch")
        for part in (*node.module.split("."), *(alias.name for alias in node.names))
    ]
    private = {(n, word) for n, word in used if re.match("_[^_]", word) and word not in own}
    assert not {
        (name, word) for name, word in private if not name.startswith(("_torch", "utils/_numba"))
    }


def test_no_two_classes_of_the_training_core_share_a_name():
    core = re.compile("(training|runner|analysis|runtime|tape|plan|rules|ops|device)/")
    nodes = [node for name, tree in TREES.items() if core.match(name) for node in ast.walk(tree)]
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in counts.items() if count > 1]


def test_a_call_goes_through_its_phases_in_order():
    model = memfit.optimize(tower(depth=3), budget="min")
    states = states_of(model)
    for count in (ROWS, ROWS, ROWS - 8):
        loss = model(torch.randn(count, WIDTH)).sum()
        assert states[-1][0]().phase is Phase.SEALED
        loss.backward(retain_graph=True)
        assert states[-1][0]().phase is Phase.BACKWARD
    assert [phase for _, phase in states] == [Phase.RECORDING, Phase.FOLLOWING, Phase.RESIZED]
    with pytest.raises(AssertionError):
        states[-1][0]().move_to(Phase.SEALED)
