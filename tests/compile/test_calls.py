"""The ways in which `torch.compile` and `optimize` meet, and the one budget that they keep."""

import copy
import gc
import re
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    Calls,
    aot,
    assert_keeps_budget,
    assert_near,
    backprop,
    compile_optimized,
    run_step,
)
from oracle import ACTIVATION, WIDTH, rows, tower
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import memfit
from memfit.compile.graphs.graph import Graph


def in_place(model, **options):
    memfit.optimize(model, **options).compile(backend="aot_eager")
    return model


def inside_a_function(model, fullgraph=False, **options):
    memfit.optimize(model, **options)
    return aot(lambda x: model(x) * 1, fullgraph=fullgraph)


def block_by_block(model, **options):
    for block in model[:-1]:
        block.compile(backend="aot_eager")
    return memfit.optimize(model, **options)


SPELLINGS = {
    "compile(optimize)": compile_optimized,
    "optimize(compile)": lambda model, **options: memfit.optimize(aot(model), **options),
    "model.compile()": in_place,
    "fullgraph": lambda model, **options: aot(memfit.optimize(model, **options), fullgraph=True),
    "a function": lambda model, **options: aot(memfit.optimize(lambda x: model(x), **options)),
    "traced from outside": inside_a_function,
    "in a full graph": lambda model, **options: inside_a_function(model, True, **options),
    "block by block": block_by_block,
    "not exact": partial(compile_optimized, exact=False),
}


@pytest.fixture
def compilations(monkeypatch):
    """The graphs for which a backend has made code."""
    made, compile_graph = [], Graph.compile

    def counted(graph, order):
        code = compile_graph(graph, order)
        made.append(graph)
        return code

    monkeypatch.setattr(Graph, "compile", counted)
    return made


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_keeps_the_budget(spelling, compilations):
    assert_keeps_budget(tower(depth=6), SPELLINGS[spelling], share=0.55, tolerance=1e-4)
    # The first block's input needs no gradient, so Dynamo gives that block a graph of its own.
    assert len(compilations) == (2 if spelling == "block by block" else 1)


def test_a_share_is_of_plain_eagers_peak_and_holds_from_the_first_step():
    model, x = tower(depth=6), rows()
    plain = run_step(model, model, x)[1]
    compiled = compile_optimized(model, budget=0.5)
    assert max(run_step(model, compiled, x)[1] for _ in range(2)) <= plain / 2
    report = memfit.report(compiled)
    assert report.minimum_bytes < report.planned_bytes <= plain / 2
    assert report.planned_bytes == pytest.approx(run_step(model, compiled, x)[1], rel=0.03)
    assert {row.form for row in report.rows} == {"kept", "recomputed"}
    assert {"0.first", "5.middle"} <= {row.module for row in report.rows}


def attention_with_shortcuts_in_eager_mode(net, x):
    query, key = x.view(1, 8, -1, WIDTH), net.key(x[: len(x) // 8]).view(1, 1, -1, WIDTH)
    if torch.compiler.is_compiling():
        mask = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
        copies = (each.expand_as(query).contiguous() for each in (key, -key))
        return F.scaled_dot_product_attention(query, *copies, mask).view_as(x)
    options = {"is_causal": True, "enable_gqa": True}
    return F.scaled_dot_product_attention(query, key, -key, **options).view_as(x)


@pytest.mark.cpu_only("Which kernel takes shared keys differs between devices")
def test_a_share_is_not_of_the_detours_that_traced_code_takes():
    def middle():
        return Calls(attention_with_shortcuts_in_eager_mode, key=nn.Linear(WIDTH, WIDTH))

    model, x = tower(middle, depth=6), rows()
    plain = run_step(model, model, x)[1]
    compiled = compile_optimized(model, budget=0.7)
    assert run_step(model, compiled, x)[1] <= 0.7 * plain
    assert 0.9 * plain < memfit.report(compiled).plain_bytes <= 1.005 * plain
    assert run_step(model, compiled, x)[1] <= 0.7 * plain


def settings_of_torch():
    configs = torch._dynamo.config, torch._functorch.config, torch._inductor.config
    hooks = (
        torch._dynamo.eval_frame._callback_from_stance,
        torch._functorch.aot_autograd.aot_stage2_compile,
    )
    return [config.save_config() for config in configs], hooks


def test_one_graph_serves_two_budgets_and_a_plain_model():
    """Dynamo would give all three the same code, since their classes and shapes are equal."""
    loose, tight, plain = (tower(depth=6) for _ in range(3))
    x, untouched = rows(), aot(plain)
    backprop(untouched, x)
    before, peak = settings_of_torch(), run_step(plain, untouched, x)[1]
    assert_keeps_budget(loose, share=0.9)
    compiled = assert_keeps_budget(tight, share=0.45)
    assert run_step(plain, untouched, x)[1] == peak
    assert settings_of_torch() == before
    memfit.restore(compiled)
    backprop(compiled, x)
    assert run_step(tight, compiled, x)[1] == peak


def halves(net, x):
    x = net.first(x)
    torch._dynamo.graph_break()
    return net.second(x)


def test_graphs_on_both_sides_of_a_break_share_the_budget(compilations):
    assert_keeps_budget(Calls(halves, first=tower(depth=4)[:-1], second=tower(depth=4)), share=0.4)
    assert len(compilations) == 2


def test_a_break_in_a_loop_may_leave_nothing_compiled():
    def loop(net, x):
        for layer in net.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(12))
    assert_keeps_budget(Calls(loop, layers=layers), share=0.6, compiles=False)


def test_eager_layers_are_planned_too_if_they_save_much():
    def half_compiled(model, **options):
        for block in model[:5]:
            block.compile(backend="aot_eager")
        return memfit.optimize(model, **options)

    assert_keeps_budget(tower(depth=12), half_compiled, share=0.55)


@pytest.mark.slow
def test_a_compiled_block_under_checkpoint_is_left_as_it_is():
    def checkpointed(net, x):
        return net.rest(checkpoint(net.block, x, use_reentrant=False))

    def prepare(model, **options):
        model.block.compile(backend="aot_eager")
        return memfit.optimize(model, **options)

    assert_keeps_budget(Calls(checkpointed, block=tower()[0], rest=tower()), prepare, share=0.7)


def test_lengths_that_grow_and_shrink_take_few_compilations(compilations):
    model, counter = tower(depth=4), CompileCounterWithBackend("aot_eager")
    twin, budget = copy.deepcopy(model), 9 * ACTIVATION
    compiled = compile_optimized(model, counter, budget=budget)
    for length in 300, 400, 500, 600, 700, 800, 900, 1000, 1024, 450, 990:
        x = torch.randn(length, WIDTH)
        if length in (300, 400, 700, 800, 900, 1000, 1024):
            backprop(compiled, x)
        ran_compiled, peak, state = run_step(model, compiled, x)
        assert peak <= budget
        assert_near(state, run_step(twin, twin, x)[2])
    assert ran_compiled
    assert len(set(compilations)) == 2
    assert len(compilations) <= 4


def test_a_budget_out_of_reach_is_refused_once_that_is_known():
    model, x = tower(depth=4), rows()
    compiled = compile_optimized(model, budget=ACTIVATION)
    backprop(compiled, x)
    model.zero_grad()
    for _ in range(2):
        with pytest.raises(memfit.BudgetError, match="No plan for the compiled code"):
            backprop(compiled, x)
    assert all(p.grad is None for p in model.parameters())


def test_a_budget_out_of_reach_warns_once_and_names_one_that_holds():
    model, x = tower(depth=4), rows()
    compiled = compile_optimized(model, budget=ACTIVATION, strict=False)
    with pytest.warns(UserWarning, match="No plan for the compiled code") as caught:
        assert [backprop(compiled, x) for _ in range(3)] == [False, True, True]
    (message,) = (str(each.message) for each in caught if "memfit" in str(each.message))
    least = int(re.search(r"budget=(\d+)", message)[1])
    compiled = compile_optimized(model, budget=least)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "memfit")
        backprop(compiled, x)
    assert 0.9 * least < run_step(model, compiled, x)[1] <= least


def test_without_gradients_the_model_is_compiled_as_ever():
    counter, model, x = CompileCounterWithBackend("aot_eager"), tower(depth=2), rows()
    with torch.no_grad():
        expected = model(x)
        assert torch.equal(compile_optimized(model, counter, budget="min")(x), expected)
    assert counter.frame_count == 1


def test_a_compiled_model_dies_with_its_last_reference():
    model = in_place(tower(depth=2), budget="min")
    for _ in range(2):
        backprop(model, rows())
    weight = weakref.ref(model[0].first.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_forward_that_calls_the_models_other_methods():
    class LikeTimm(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = tower(), nn.Linear(4, 4)

        def forward_features(self, x):
            return self.blocks(x)

        def forward_head(self, x, pre_logits=False):
            return x if pre_logits else self.head(x)

        def forward(self, x):
            return self.forward_head(self.forward_features(x))

    assert_keeps_budget(LikeTimm())
