"""Importing this gives the process an accelerator called "sim", for good. It needs g++.

It computes real values with the CPU's kernels. Like a GPU it has its own autograd thread, a
generator with a seed and an offset, stream ids, errors for mixed devices, and a caching allocator
with statistics, fragmentation and a hard capacity. Its side streams' copies can run late or early.
It cannot show time, races between kernels, cuDNN's and cuBLAS's workspaces, `is_cuda` branches,
CUDA graphs, several devices, or sparse and nested tensors.

    pytest --device sim tests/tape
    PYTHONPATH=tests python -m simulated compare cifar-resnet-32 --input 8x3x32x32 --device sim
"""

from simulated import autocast, collectives, cuda_ops
from simulated.backend import (
    DEVICE,
    capacity,
    copied_bytes,
    copies,
    generator,
    generator_was_set,
    launches,
    pinnable,
    pinned_bytes,
    races,
    waits,
)

__all__ = [
    "DEVICE",
    "capacity",
    "copied_bytes",
    "copies",
    "generator",
    "generator_was_set",
    "launches",
    "pinnable",
    "pinned_bytes",
    "races",
    "waits",
]

autocast.register()
collectives.register()
cuda_ops.register()
