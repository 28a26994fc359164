"""What a recomputation in the backward graph could get wrong."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerators import skip_if_real
from compiling import (
    Calls,
    aot,
    assert_keeps_budget,
    assert_near,
    backprop,
    backward_twice,
    compile_optimized,
    needs_inductor,
    node_names,
    run_step,
)
from oracle import WIDTH, loss_of, rows, tower
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import memfit
from memfit.compile.graphs.graph import Graph

calls_of_stateful = []


@torch.library.custom_op("memfit_tests::stateful", mutates_args=())
def stateful(x: torch.Tensor) -> torch.Tensor:
    calls_of_stateful.append(1)
    return x * 2


stateful.register_fake(torch.empty_like)
stateful.register_autograd(lambda ctx, gradient: gradient * 2)

MIDDLES = {
    "dropout": lambda: nn.Sequential(nn.GELU(), nn.Dropout(0.3)),
    "running statistics": lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)),
    "in place on a view": lambda: Calls(lambda _, x: (x[:, :8].mul_(2), x.sin())[1]),
    "a constant": lambda: Calls(
        lambda _, x: (x * torch.tensor([*range(WIDTH)], device=x.device)).tanh()
    ),
    "complex numbers": lambda: Calls(lambda _, x: (x.sin() * (1 + 1j)).exp().real),
    "a checkpoint with dropout": lambda: Calls(
        lambda net, x: checkpoint(net.inner, x, use_reentrant=False).sin(),
        inner=nn.Sequential(nn.Dropout(0.3), nn.GELU()),
    ),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_gradients_and_buffers_are_those_of_plain_pytorch(middle):
    if "checkpoint" in middle:
        skip_if_real("torch.compile gives a region a generator of its own")
    compiled = assert_keeps_budget(tower(MIDDLES[middle], depth=5), share=0.7, tolerance=1e-4)
    assert any(row.form == "recomputed" for row in memfit.report(compiled).rows)


REGIONS = {
    "plain": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]),
    ),
    "nested": lambda f, x: checkpoint(
        lambda x: checkpoint(f, x, use_reentrant=False) * 2, x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("region", REGIONS.values(), ids=REGIONS)
def test_dropout_in_a_checkpoint_has_the_same_mask_in_backward_from_the_first_step(region):
    def forward(net, x):
        dropped = region(net.dropout, x.exp())
        return net.rest(dropped).sum(), dropped.detach()

    call = compile_optimized(Calls(forward, dropout=nn.Dropout(), rest=tower()), budget=0.5)
    for _ in range(4):
        loss, dropped = call(x := rows().requires_grad_())
        loss.backward()
        assert torch.equal(x.grad != 0, dropped != 0)
    assert "CompiledFunctionBackward" in node_names(loss)


def test_batch_norms_counter_does_not_have_the_graph_traced_twice(monkeypatch):
    traced = []
    monkeypatch.setattr(Graph, "trace", lambda graph: traced.append(graph))
    model = compile_optimized(tower(MIDDLES["running statistics"], depth=1), budget="min")
    assert [backprop(model, rows()) for _ in range(2)] == [False, True]
    assert not traced


@pytest.mark.slow
def test_two_calls_before_one_backward_update_the_statistics_twice():
    def twice(model, x):
        loss = loss_of(model(x)) + loss_of(model(x.flip(0) * 2))
        ran_compiled = "CompiledFunctionBackward" in node_names(loss)
        loss.backward()
        return ran_compiled

    def prepare(model, budget):
        return compile_optimized(model, budget="min")

    model = tower(MIDDLES["running statistics"], depth=4)
    assert_keeps_budget(model, prepare, share=0.8, step=twice, tolerance=1e-4)


def test_a_retained_graph():
    model, x = tower(depth=3), rows()
    expected = run_step(model, model, x, backward_twice)[2]
    compiled = compile_optimized(model, budget="min")
    backprop(compiled, x)
    ran_compiled, _, state = run_step(model, compiled, x, backward_twice)
    assert ran_compiled
    assert_near(state, expected)


def test_an_input_that_is_overwritten_later_is_not_replayed_from():
    def overwrites(net, x):
        hidden = net.stem(x)
        output = net.compiled(hidden)
        hidden.zero_()
        return output

    def prepare(model, **options):
        model.compiled.compile(backend="aot_eager")
        return memfit.optimize(model, **options)

    inner = Calls(lambda net, x: net.rest(x + 1), rest=tower(depth=6))
    assert_keeps_budget(
        Calls(overwrites, stem=nn.Linear(WIDTH, WIDTH), compiled=inner), prepare, 0.6
    )


@pytest.mark.slow
def test_an_output_may_be_written_to_as_in_plain_pytorch():
    def both(net, x):
        hidden = net.first(x)
        return hidden, net.second(hidden + 1)

    def step(model, x):
        return backprop(lambda x: (pair := model(x))[0].mul_(2)[:, :4] + pair[1], x)

    model = Calls(both, first=tower(depth=3)[:-1], second=tower(depth=4))
    assert_keeps_budget(model, share=0.7, step=step)


def test_an_op_from_outside_aten_runs_once():
    model = tower(lambda: Calls(lambda _, x: stateful(x).sin().sin().sin()), depth=4)
    compiled = assert_keeps_budget(model, share=0.7)
    calls_of_stateful.clear()
    backprop(compiled, rows())
    assert len(calls_of_stateful) == 4
    assert "pinned" in {row.form for row in memfit.report(compiled).rows}


def test_autocast():
    def step(model, x):
        return backprop(torch.autocast(x.device.type, torch.bfloat16)(model), x)

    assert_keeps_budget(tower(depth=6), share=0.65, step=step, tolerance=1e-2)


@pytest.mark.slow
def test_dynamic_from_the_start_with_floats_that_dynamo_must_specialize():
    def prepare(model, **options):
        return aot(memfit.optimize(model, **options), dynamic=True)

    def middle():
        return Calls(
            lambda net, x: F.dropout(net.norm(x.view(-1, 2, 32)), 0.2).view_as(x),
            norm=nn.LayerNorm(32),
        )

    model = tower(middle, depth=4)
    twin, compiled = copy.deepcopy(model), assert_keeps_budget(model, prepare, share=0.7)
    x = torch.randn(700, WIDTH)
    ran_compiled, _, state = run_step(model, compiled, x)
    assert ran_compiled
    assert_near(state, run_step(twin, twin, x)[2])


def test_a_float_that_changes_and_that_dynamo_must_specialize():
    def middle():
        return nn.Sequential(nn.GELU(), nn.Dropout(0.1))

    def with_a_later_break(net, x):
        x = net.layers(x)
        torch._dynamo.graph_break()
        x = x * net.layers[0].middle[1].p
        torch._dynamo.graph_break()  # here Dynamo forgets what it has specialized
        return x

    model, x = Calls(with_a_later_break, layers=tower(middle, depth=2)), rows()
    twin, compiled = copy.deepcopy(model), compile_optimized(model, budget="min")
    for chance in 0.1, 0.4:
        for block in *model.layers[:-1], *twin.layers[:-1]:
            block.middle[1].p = chance
        for _ in range(2):
            backprop(compiled, x)
        ran_compiled, _, state = run_step(model, compiled, x)
        assert ran_compiled
        assert_near(state, run_step(twin, twin, x)[2])


@pytest.mark.cpu_only("gloo")
@pytest.mark.parametrize("order", ["compile(DDP)", "DDP(compile)"])
def test_the_buckets_of_ddp_share_the_budget(order, tmp_path, monkeypatch):
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 2**15)

    def prepare(model, **options):
        def ddp(module):
            return nn.parallel.DistributedDataParallel(module, bucket_cap_mb=0.06)

        memfit.optimize(model, **options)
        return aot(ddp(model)) if order == "compile(DDP)" else ddp(aot(model))

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        # DDP makes its buckets anew in the second step.
        assert_keeps_budget(tower(depth=6), prepare, share=0.55, warm_ups=2)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_inductor)])
@pytest.mark.parametrize("target", ["bias", "input"])
def test_a_write_through_data_before_backward_raises(target, backend):
    if target == "input":
        skip_if_real("it fails an assertion, which ends the process")
    model, x = tower(depth=4), rows()
    call = compile_optimized(model, backend, budget="min")
    for _ in range(2):
        backprop(call, x)
    loss = loss_of(call(x))
    (x if target == "input" else model[0].first.bias).data.add_(1)
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


def test_a_compiled_module_that_has_no_length():
    model = nn.Linear(WIDTH, WIDTH)
    twin, x = copy.deepcopy(model), rows()
    assert_near(run_step(model, memfit.optimize(aot(model)), x)[2], run_step(twin, twin, x)[2])
