import copy
import gc
import inspect
import json
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from oracle import (
    assert_identical,
    backprop,
    device_type,
    forms,
    loss_of,
    measured,
    rows,
    same_as_plain,
    tower,
)
from torch import nn

import memfit
from memfit.training import wrappers

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = tower()

    def training_step(self, x, scale=1.0):
        """Two calls and the loss."""
        return scale * loss_of(self.net(x) - self.net(x.flip(0)))

    @memfit.optimize(budget=0.4)
    def decorated_step(self, x, scale=1.0):
        return self.training_step(x, scale)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda trainer: memfit.optimize(trainer.training_step, budget=0.4),
        lambda trainer: memfit.optimize(budget=0.4)(
            lambda x, scale: trainer.training_step(x, scale)
        ),
        lambda trainer: trainer.decorated_step,
    ],
    ids=["method", "function", "decorated method"],
)
def test_callables_share_one_budget(wrap):
    trainer, x = Trainer(), rows()

    def gradients(step):
        return dict(enumerate(torch.autograd.grad(step(x, scale=2.0), trainer.parameters())))

    expected, plain = measured(gradients, trainer.training_step)
    step = wrap(trainer)
    for _ in range(2):
        actual, peak = measured(gradients, step)
        assert_identical(actual, expected)
        assert peak <= 0.4 * plain
    assert memfit.report(step).rows[0].module.endswith("0.middle")
    assert measured(gradients, memfit.restore(step))[1] == plain


def test_a_wrapper_looks_like_its_function_and_is_not_stacked():
    function = Trainer().training_step
    wrapper = memfit.optimize(memfit.optimize(function), budget="min")
    assert inspect.signature(wrapper) == inspect.signature(function)
    assert (wrapper.__name__, wrapper.__doc__) == (function.__name__, function.__doc__)
    assert memfit.restore(wrapper) is function


def test_restore_leaves_no_trace():
    model = tower()
    before = dict(vars(model))
    backprop(memfit.optimize(memfit.optimize(model), budget="min"), rows())
    assert memfit.restore(model) is model
    assert vars(model) == before
    assert memfit.restore(model) is model


def test_a_forward_of_the_instances_own_is_run_and_put_back():
    model = nn.Linear(2, 2)
    model.forward = own = lambda x: x + 1
    assert memfit.optimize(model)(1) == 2
    assert memfit.restore(model).forward is own


def test_hooks_and_python_run_once():
    model, calls = memfit.optimize(tower(), budget="min"), []
    for module in (model, model[3]):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    backprop(model, rows())
    assert calls == [model[3], model]


def test_the_outermost_call_wins():
    model = tower()
    memfit.optimize(model[2], budget=1024)
    backprop(memfit.optimize(model, budget=0.5), rows())
    assert forms(model)["recomputed"]
    with pytest.raises(memfit.MemfitError, match="nothing to report"):
        memfit.report(model[2])


def test_copies_and_replicas_run_themselves():
    model = memfit.optimize(nn.Sequential(nn.Linear(64, 4)), budget="min")
    for twin in (copy.deepcopy(model), model._replicate_for_data_parallel()):
        twin[0] = nn.Linear(64, 7)
        assert twin(rows()).shape[1] == 7
        assert memfit.report(twin).plans_made


def test_a_model_pickled_in_format_1_loads():
    model = torch.load(FIXTURES / "optimized_v1.pt", weights_only=False).to(device_type())
    settings = model.forward.runner.settings
    assert (settings.budget, settings.rules, settings.strict) == ("min", ("relu",), False)
    x = torch.randn(64, 2)
    output = model(x)
    assert memfit.report(model).plans_made == 1
    assert_identical(output.detach(), memfit.restore(model)(x).detach())


def test_hints_pickled_in_format_1_hold():
    model = torch.load(FIXTURES / "hinted_v1.pt", weights_only=False).to(device_type())
    model(torch.randn(64, 2)).sum().backward()
    forms = {row.module: row.form for row in memfit.report(model).rows}
    assert (forms["1"], forms["3"]) == ("kept", "recomputed")


def test_a_model_from_a_newer_memfit_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wrappers, "PICKLE_VERSION", 99)
        data = pickle.dumps(memfit.optimize(nn.Linear(2, 2)))
    with pytest.raises(memfit.MemfitError, match="Upgrade memfit"):
        pickle.loads(data)


def test_report():
    model = tower()
    with pytest.raises(memfit.MemfitError, match="not optimized"):
        memfit.report(model)
    _, peak = measured(backprop, memfit.optimize(model, budget=0.5), rows())
    report = memfit.report(model)
    assert report.minimum_bytes < report.planned_bytes <= report.plain_bytes / 2
    assert report.planned_bytes == pytest.approx(peak, rel=0.03)
    assert report.slowdown > 1
    data = json.loads(json.dumps(report.to_dict()))
    assert data["plans_made"] == 1
    first = {"module": "0.middle", "op": "gelu", "shape": [1024, 64], "bytes": 2**18}
    assert first.items() <= data["rows"][0].items()
    assert len(report.rows) == 30


def test_a_gradient_penalty_inside_the_call():
    class Penalized(nn.Module):
        def __init__(self):
            super().__init__()
            self.critic = tower(lambda: nn.Sequential(nn.LeakyReLU(), nn.Dropout(), nn.Tanh()), 4)

        def forward(self, x):
            score = self.critic(x.requires_grad_())
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            return score + slope.square().sum(1, keepdim=True)

    for setting in ("min", "lossless"):
        same_as_plain(setting, Penalized, saves=[])
    model = memfit.optimize(Penalized(), budget="min")
    for _ in range(5):
        backprop(model, rows())
    assert memfit.report(model).plans_made == 1


def test_inner_backward_passes_that_free_their_graphs_free_what_was_rebuilt():
    """Adversarial training: each attack step differentiates the model and is then done with it."""

    class Attacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = tower(nn.ReLU, 6)

        def forward(self, x):
            for _ in range(3):
                x = x.detach().requires_grad_()
                x = x + 0.1 * torch.autograd.grad(self.network(x).sum(), x)[0].sign()
            return self.network(x.detach())

    for setting in ("min", "lossless"):
        # Each attack's input stays, for replays.
        same_as_plain(setting, Attacked, saves=[], otherwise=1.1)


def test_branches_that_are_differentiated_one_after_the_other():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = tower(nn.ReLU, 5), tower(nn.Dropout, 5)

        def forward(self, x):
            return self.first(x), self.second(x)

    def step(model, x):
        for output in model(x):
            loss_of(output).backward()

    for setting in ("min", "lossless"):
        same_as_plain(setting, Pair, step, saves=["min"])


def test_a_step_leaves_no_cycles(monkeypatch):
    model, tapes = memfit.optimize(tower(), budget=0.5), []
    backprop(model, rows())
    close = memfit.tape.tape.Tape.close
    monkeypatch.setattr(
        "memfit.tape.tape.Tape.close", lambda tape: (tapes.append(weakref.ref(tape)), close(tape))
    )
    gc.disable()
    try:
        output, _ = backprop(model, rows())
        assert output.grad_fn is not None
        assert tapes[0]() is None
    finally:
        gc.enable()


def test_an_interrupt_leaves_no_mode_or_hook_on():
    def interrupted(x):
        x.sin()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        memfit.optimize(interrupted)(rows().requires_grad_())
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not memfit._torch.saved_tensor_hooks_are_set()


def test_import_and_a_step_load_nothing_optional():
    program = (
        "import sys, torch, memfit;"
        "memfit.optimize(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward();"
        "print({'torchvision', 'timm', 'transformers', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
