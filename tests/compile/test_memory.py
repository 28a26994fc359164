"""`memory=` holds for all of a loop that calls compiled code."""

import re
from functools import partial

import pytest
from compiling import aot, assert_near, node_names
from stepping import already_held, batch_loss, layers, whole_run
from torch import optim

import memfit

WIDTH, DEPTH, ROWS = 128, 16, 512
WEIGHTS = DEPTH * WIDTH * (WIDTH + 1) * 4
"""The activations take four times as much."""


def loop(memory=None, batches=1, strict=True, **step_options):
    held, model = already_held(), layers(WIDTH, DEPTH)
    call = (
        aot(memfit.optimize(model, memory=int(memory) + held, strict=strict)) if memory else model
    )
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    if step_options:
        memfit.optimize_step(optimizer, **step_options)
    for _ in range(3):
        for _ in range(batches):
            loss = batch_loss(call, rows=ROWS, width=WIDTH)
            ran_compiled = "CompiledFunctionBackward" in node_names(loss)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert ran_compiled == bool(memory)
    return memfit.restore(model).state_dict()


@pytest.mark.parametrize(
    ("multiple", "batches", "options"), [(5.6, 2, {}), (5, 1, {"in_backward": True})]
)
@pytest.mark.filterwarnings("error:memfit")
def test_memory_holds(multiple, batches, options):
    expected, plain_peak = whole_run(partial(loop, batches=batches))
    actual, peak = whole_run(partial(loop, multiple * WEIGHTS, batches, **options))
    assert peak <= multiple * WEIGHTS < plain_peak
    assert_near([*actual.values()], [*expected.values()])


@pytest.mark.slow
def test_too_little_memory_warns_once_and_names_what_holds(recwarn):
    held = already_held()
    loop(3 * WEIGHTS, strict=False)
    (message,) = (str(each.message) for each in recwarn if "memfit" in str(each.message))
    least = int(re.search(r"memory=(\d+)", message)[1]) - held
    recwarn.clear()
    assert 0.9 * least < whole_run(partial(loop, least))[1] <= least
    assert not [each for each in recwarn if "memfit" in str(each.message)]
