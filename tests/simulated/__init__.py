"""Importing this gives the process an accelerator called "sim", for good. It needs g++.

It computes real values with the CPU's kernels. Like a GPU it has its own autograd thread, a
generator with a seed and an offset, stream ids, errors for mixed devices, and a caching allocator
with statistics, fragmentation and a hard capacity. It cannot show time, races between streams,
cuDNN's and cuBLAS's workspaces, `is_cuda` branches, CUDA graphs, several devices, or sparse and
nested tensors.

    pytest --device sim tests/tape
    PYTHONPATH=tests python -m simulated compare cifar-resnet-32 --input 8x3x32x32 --device sim
"""

from simulated import autocast, collectives, cuda_ops
from simulated.backend import DEVICE, capacity, generator, generator_was_set, launches, waits

__all__ = ["DEVICE", "capacity", "generator", "generator_was_set", "launches", "waits"]

autocast.register()
collectives.register()
cuda_ops.register()
