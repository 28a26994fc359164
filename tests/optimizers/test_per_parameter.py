"""An optimizer is stepped in parts only if it is listed, or its user says that it may be."""

import importlib
from functools import partial

import pytest
import timm.optim
import torch
import transformers
from oracle import assert_identical
from stepping import batch_loss, layers, same_as_plain_step, steps, weight_bytes
from torch import nn, optim

import memfit
from memfit.optimizers import known


class SharedRate(optim.SGD):
    """It divides by the norm of all gradients."""

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        norm = nn.utils.get_total_norm([p.grad for p in parameters])
        for p in parameters:
            p -= 0.1 * p.grad / norm


class ByPlace(optim.Optimizer):
    """A parameter's rate goes by its group and its position there."""

    def __init__(self, parameters, skips):
        super().__init__([{"params": parameters[:3]}, {"params": parameters[3:]}], {})
        self.skips = skips
        for p in parameters:
            self.state[p]["is_matrix"] = p.dim() == 2

    @torch.no_grad()
    def step(self):
        for number, group in enumerate(self.param_groups):
            for position, p in enumerate(group["params"]):
                rate = 0.1 / (1 + number + 2 * position + self.state[p]["is_matrix"])
                if not (self.skips and p.grad is None):
                    p -= rate * p.grad


class WithModes(optim.Optimizer):
    """As a schedule-free optimizer, it starts in eval mode and can't step then."""

    def __init__(self, parameters, noise=0.0):
        super().__init__(parameters, {"count": 0})
        self.is_training, self.noise = False, noise

    @torch.no_grad()
    def step(self):
        if not self.is_training:
            raise RuntimeError("not in train mode")
        for group in self.param_groups:
            group["count"] += 1
            for p in filter(lambda p: p.grad is not None, group["params"]):
                ahead = self.state[p].setdefault("ahead", p.clone()).sub_(0.1 * p.grad)
                p.lerp_(ahead, 1 / group["count"])
                if self.noise:
                    p += self.noise * torch.randn_like(p)


def prodigy(parameters):
    return pytest.importorskip("prodigyopt").Prodigy(parameters)


@pytest.mark.parametrize("make", [SharedRate, timm.optim.Lamb, prodigy])
def test_any_other_optimizer_is_stepped_whole(make):
    same_as_plain_step(lambda change: steps(model := layers(), change(make(model.parameters())), 6))
    for options in {"in_backward": True}, {"offload": True}:
        with pytest.raises(memfit.MemfitError, match="per_parameter"):
            memfit.optimize_step(make(layers().parameters()), **options)


def test_prodigy_is_not_taken_at_its_users_word():
    with pytest.raises(memfit.MemfitError, match="one rate from all gradients"):
        memfit.optimize_step(prodigy(layers().parameters()), per_parameter=True)


def test_a_subclass_is_listed_only_if_it_leaves_the_update_alone():
    class Preset(optim.AdamW):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.5)

    class Gathering(Preset):
        def _init_group(self, *args):
            return super()._init_group(*args)

    named_alike = type("AdamW", (optim.Optimizer,), {})
    parameters = list(layers().parameters())
    assert known.is_per_parameter(Preset(parameters))
    assert not known.is_per_parameter(Gathering(parameters))
    assert not known.is_per_parameter(named_alike(parameters, {}))


def test_a_setting_that_couples_later_is_refused_before_any_update():
    model = layers()
    optimizer = timm.optim.Lamb(model.parameters(), max_grad_norm=None)
    before = steps(model, memfit.optimize_step(optimizer, in_backward=True))
    optimizer.defaults["max_grad_norm"] = 1.0
    with pytest.raises(memfit.MemfitError, match="global gradient norm"):
        batch_loss(model).backward()
    assert_identical(steps(model, optimizer, 0), before)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("skips", [False, True])
def test_parameters_keep_their_places(skips, in_backward):
    def loop(change):
        return steps(model := layers(), change(ByPlace(list(model.parameters()), skips)))

    same_as_plain_step(loop, per_parameter=True, in_backward=in_backward)


def test_an_optimizer_that_starts_in_eval_mode():
    def loop(change):
        optimizer = change(WithModes((model := layers()).parameters()))
        optimizer.is_training = True
        return steps(model, optimizer)

    same_as_plain_step(loop, per_parameter=True, in_backward=True)


@pytest.mark.parametrize("text", ["not in train mode", "random numbers", "'is_training' was"])
def test_what_shows_only_once_it_steps(text):
    optimizer = WithModes((model := layers()).parameters(), noise=text == "random numbers")
    memfit.optimize_step(optimizer, per_parameter=True, in_backward=True)
    optimizer.is_training = text != "not in train mode"
    with pytest.raises(memfit.MemfitError, match=text):  # noqa: PT012
        batch_loss(model).backward()
        optimizer.is_training = False
        optimizer.step()


@pytest.mark.cpu_only("an accelerator needs more room")
@pytest.mark.parametrize(
    ("make", "text"), [(SharedRate, "per_parameter=True"), (timm.optim.Lamb, None)]
)
def test_a_budget_error_advises_only_what_the_optimizer_allows(make, text):
    model = layers(128, 24)
    optimizer = make(model.parameters())
    with pytest.raises(memfit.BudgetError) as raised:
        batch_loss(memfit.optimize(model, memory=int(1.5 * weight_bytes(model))), 8, 128)
    assert text in str(raised.value) if text else "optimize_step" not in str(raised.value)
    del optimizer


# The listed libraries

SETTINGS = {
    "Lamb": {"max_grad_norm": None},
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "SGDP": {"lr": 0.1},
}
LISTED = [
    *(("timm.optim", name) for name in known._PER_PARAMETER["timm.optim"].split()),
    ("transformers.optimization", "Adafactor"),
    *(
        ("bitsandbytes.optim", name)
        for name in ("AdamW8bit", "PagedAdam32bit", "AdEMAMix8bit", "Lion8bit", "SGD", "LAMB")
    ),
]


@pytest.mark.cpu_only("the libraries have no kernels for the simulated accelerator")
@pytest.mark.parametrize(("package", "name"), LISTED)
def test_listed_optimizers(package, name, tmp_path):
    kind = getattr(pytest.importorskip(package), name)

    def loop(change):
        model = layers(64, 2)
        optimizer = change(kind(model.parameters(), **SETTINGS.get(name, {})))
        return steps(model, optimizer, loss=partial(batch_loss, width=64))

    same_as_plain_step(loop, in_backward=True, offload=tmp_path)


@pytest.mark.parametrize("package", known._PER_PARAMETER)
def test_each_listed_name_exists(package):
    pytest.importorskip(package.partition(".")[0])
    module = importlib.import_module(package)
    assert all(hasattr(module, name) for name in known._PER_PARAMETER[package].split())


@pytest.mark.cpu_only("torchao has no kernels for the simulated accelerator")
def test_torchao_with_stochastic_rounding():
    make = partial(pytest.importorskip("torchao.optim").AdamW8bit, bf16_stochastic_round=True)

    def loop(change, dtype):
        model = layers(64, 2).to(dtype)
        optimizer = change(make(model.parameters()))
        for _ in range(3):
            model(torch.randn(6, 64, dtype=dtype)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    with torch.compiler.set_stance("force_eager"):
        same_as_plain_step(partial(loop, dtype=torch.float32), in_backward=True)
        same_as_plain_step(partial(loop, dtype=torch.bfloat16))
    with pytest.raises(memfit.MemfitError, match="random numbers"):
        memfit.optimize_step(make(layers().bfloat16().parameters()), in_backward=True)


@pytest.mark.cpu_only("Trainer chooses its device itself")
@pytest.mark.parametrize("options", [{}, {"in_backward": True}])
def test_trainer_keeps_32_bit_state_for_embeddings_only(options, tmp_path):
    manager = pytest.importorskip("bitsandbytes.optim").GlobalOptimManager.get_instance()

    def loop(change):
        manager.initialize()
        config = transformers.GPT2Config(n_embd=64, n_head=2, n_layer=2, vocab_size=64)
        model = transformers.GPT2LMHeadModel(config)
        texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (24, 8))]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, optim="adamw_8bit", max_grad_norm=0, save_strategy="no"
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=texts)
        change(trainer.create_optimizer())
        trainer.train()
        return model.state_dict()

    try:
        same_as_plain_step(loop, **options)
    finally:
        manager.initialize()
