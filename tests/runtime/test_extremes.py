"""Calls that would crash the process, or fail inside memfit, unless it takes care."""

import textwrap

import pytest
import torch
from launching import python
from oracle import WIDTH, loss_of, same_as_plain, tower
from torch import nn


class IntoBuffer(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op
        self.register_buffer("matrix", torch.randn(WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        with torch.no_grad():
            operands = (x, x, self.matrix) if self.op is torch.addmm else (x, self.matrix)
            product = self.op(*operands, out=torch.empty_like(x))
        return (x * product).tanh()


@pytest.mark.parametrize("op", [torch.mm, torch.addmm, torch.matmul])
def test_a_product_that_is_written_into_a_buffer(op):
    same_as_plain("min", lambda: tower(lambda: IntoBuffer(op)))


def test_a_block_of_inference_mode_off_around_many_small_ops():
    class Chain(nn.ModuleList):
        def forward(self, x):
            with torch.inference_mode(False):
                for layer in self:
                    x = layer(x).tanh().sin().sigmoid()
            return x + 1

    def step(model, x):
        loss_of(model(x)).backward()

    def build():
        return Chain(nn.Linear(WIDTH, WIDTH) for _ in range(40))

    same_as_plain("min", build, step, options={}, saves=())


@pytest.mark.cpu_only("the stack is the host's")
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_deep_graph_is_freed_on_a_small_stack(is_refused):
    code = f"""
        import threading, torch, memfit, memfit.tape.tape

        def chain(x):
            for _ in range(4000):
                x = x.sin()
            return x.sum()

        if {is_refused}:
            memfit.tape.tape.MAX_OPS = 3900
        try:
            held = [memfit.optimize(chain, budget="min")(torch.ones(4, requires_grad=True))]
            held[0].backward()
        except memfit.MemfitError as error:
            held = [error]
        print(type(held[0]).__name__)
        threading.stack_size(2**18)
        dropper = threading.Thread(target=held.clear)
        dropper.start()
        dropper.join()
    """
    run = python("-c", textwrap.dedent(code))
    assert (run.returncode, run.stdout.strip()) == (0, "MemfitError" if is_refused else "Tensor")
