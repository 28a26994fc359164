"""Stand-ins for kernels from outside ATen, which work through pointers as Triton's do."""

import ctypes
import logging

import numpy as np
import torch
from oracle import address_of
from torch import nn

import memfit


class Apply(nn.Module):
    """`function(layer, x)` as a layer, with a statistic and a list for it to write to."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, []
        self.register_buffer("peak", torch.zeros(1))
        self.register_buffer("angles", torch.rand(64 * 64))

    def forward(self, x):
        return self.function(self, x)


def raw(tensor):
    """Unlike `numpy()`, this leaves no lasting trace on the storage."""
    span = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    memory = (ctypes.c_char * span).from_address(address_of(tensor))
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, np.float32, memory, strides=strides)


def gated():
    """A new class each time, since a `Function` that loses its trust does so for good."""

    class Gated(torch.autograd.Function):
        """Its backward writes the gradients over the saved tensors, as Liger's SwiGLU does."""

        runs = 0

        @staticmethod
        def forward(ctx, gate, up):
            Gated.runs += 1
            out = torch.empty_like(gate)
            raw(out)[:] = np.tanh(raw(gate)) * raw(up)
            ctx.save_for_backward(gate, up)
            return out

        @staticmethod
        def backward(ctx, gradient):
            gate, up = ctx.saved_tensors
            gradient, squashed = gradient.contiguous(), np.tanh(raw(gate))
            raw(gate)[:] = raw(gradient) * raw(up) * (1 - squashed**2)
            raw(up)[:] = raw(gradient) * squashed
            return gate, up

    return Gated


def gating(function):
    return lambda layer, x: function.apply(x * 2, x + 1)


class Scaled(torch.autograd.Function):
    """For a `forward` that ends in `scaled`."""

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, *[None] * (len(ctx.needs_input_grad) - 1)


def scaled(ctx, x, scale):
    ctx.scale, out = float(scale), torch.empty_like(x)
    raw(out)[:] = raw(x) * np.float32(scale)
    return out


def staying(function):
    """For a `checkpoint` region that is not seen through, since it counts its runs in a tensor."""
    runs = torch.zeros(())

    def counted(*args):
        runs.add_(1)
        return function(*args)

    return counted


def departures(caplog):
    """Why calls have left the follower, or could not start on it."""
    caplog.set_level(logging.DEBUG, "memfit")
    return lambda: [text for text in caplog.messages if "follow" in text]


def pinned(target):
    return [row for row in memfit.report(target).rows if row.form == "pinned"]
