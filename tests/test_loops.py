"""Each example's loop ends with the weights of its plain run, at a clearly lower peak."""

import copy
import importlib

import pytest
import torch
from oracle import SMALLER, assert_bytes, assert_identical, measured, same_as_plain, snapshot, tower

import memfit

LOOPS = [
    ("with_trainer", {}),
    pytest.param("with_trl", {}, marks=pytest.mark.slow),
    ("with_lightning", {}),
    ("with_accelerate", {}),
    pytest.param("with_diffusers", {}, marks=pytest.mark.slow),
    ("mixed_precision", {"dtype": torch.float16}),
    ("mixed_precision", {"dtype": torch.bfloat16}),
    ("gradient_penalty", {}),
    ("several_calls", {}),
    ("hooked_loss", {}),
]


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """It keeps its settings in class attributes."""
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def outcome(example, **options):
    torch.manual_seed(0)
    try:
        model = example.build()
    except OSError:
        pytest.skip("the pretrained weights can't be downloaded")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    untrained = snapshot(trained)
    _, peak = measured(lambda: example.train(model, **options))
    assert not all(map(torch.equal, trained.values(), untrained.values()))
    return snapshot([trained, dict(model.named_buffers()), torch.get_rng_state()]), peak


@pytest.mark.filterwarnings("error:memfit")
@pytest.mark.parametrize(("name", "options"), LOOPS)
def test_loop(name, options):
    example = importlib.import_module(name)
    expected, plain_peak = outcome(example, budget=None, **options)
    actual, peak = outcome(example, **options)
    print(f"{name}: {peak / plain_peak:.2f} of the plain peak")
    assert_identical(actual, expected)
    assert_bytes(peak, SMALLER * plain_peak, "the peak")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:memfit")
def test_qlora_under_trl_takes_less_than_its_checkpointing():
    """At this length TRL's own loss takes most of the peak, in its backward."""
    example = importlib.import_module("with_qlora")
    expected, checkpointed = outcome(example, budget=None, steps=2)
    actual, peak = outcome(example, steps=2)
    assert_identical(actual, expected)
    assert peak < checkpointed


def test_optimizing_after_accelerate_has_prepared_the_model():
    from accelerate import Accelerator

    def build():
        return Accelerator(mixed_precision="bf16").prepare(tower())

    same_as_plain("mid", build)


def test_what_accelerate_unwraps_is_still_optimized_and_can_be_restored():
    example = importlib.import_module("with_accelerate")
    model = example.train(example.build())
    twin = copy.deepcopy(model)
    twin(torch.randn(8, 64, 32)).sum().backward()
    assert memfit.report(twin).planned_bytes <= 0.4 * memfit.report(twin).plain_bytes
    assert "forward" not in vars(memfit.restore(model))
