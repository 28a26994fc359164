"""Collectives for a group of one rank, which has nothing to send. That is enough for DDP."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


def register():
    dist.Backend.register_backend("one_rank", OneRank, devices=["sim"])


class OneRank(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        assert size == 1, "the simulated accelerator serves one rank"
        super().__init__(rank, size)

    def allreduce(self, tensors, options=None):
        return _finished(tensors)

    def broadcast(self, tensors, options=None):
        return _finished(tensors)

    def allgather(self, outputs, tensors, options=None):
        for (output,), tensor in zip(outputs, tensors, strict=True):
            output.copy_(tensor)
        return _finished(outputs)


def _finished(result):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)
