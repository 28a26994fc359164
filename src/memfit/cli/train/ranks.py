"""The processes that `torchrun` has started, or this one alone."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from memfit.device import HOST, backend_of
from memfit.errors import MemfitError

Result = TypeVar("Result")


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.is_launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
        launch = dict(os.environ) if self.is_launched else {}
        self.rank, self.count = int(launch.get("RANK", 0)), int(launch.get("WORLD_SIZE", 1))
        self.is_first, is_host = self.rank == 0, backend_of(device).is_host
        self.sharing = int(launch.get("LOCAL_WORLD_SIZE", 1)) if is_host else 1
        """How many processes use this one's memory."""
        takes_its_own = self.is_launched and not is_host and device.index is None
        index = int(launch.get("LOCAL_RANK", 0))
        self.device = torch.device(device.type, index) if takes_its_own else device

    def __enter__(self) -> Self:
        if not backend_of(self.device).is_host and self.device.index is not None:
            torch.accelerator.set_device_index(self.device)
        if self.is_launched:
            # Imported any later, it would hold the group for good in its default arguments. The
            # group's threads would then outlive the run, and could abort the process as it ends.
            importlib.import_module("torch.distributed.nn")
            dist.init_process_group(dist.get_default_backend_for_device(self.device))
        return self

    def __exit__(self, *error: object) -> None:
        if self.is_launched:
            dist.destroy_process_group()

    def from_first(self, work: Callable[[], Result]) -> Result:
        """All get the first process's result, or its error."""
        if not self.is_launched:
            return work()
        parcel: list[Any] = [None]
        try:
            parcel[0] = work() if self.is_first else None
        except MemfitError as error:
            parcel[0] = error
        dist.broadcast_object_list(parcel)
        if isinstance(parcel[0], MemfitError):
            raise parcel[0]
        result: Result = parcel[0]
        return result

    def gathered(self, *numbers: float) -> Tensor:
        """On the CPU, with a row for each process."""
        own = torch.tensor(numbers, dtype=torch.float64)
        if not self.is_launched:
            return own[None]
        rows = [own.to(self.device, copy=True) for _ in range(self.count)]
        dist.all_gather(rows, own.to(self.device))
        return torch.stack(rows).to(HOST)

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.is_launched else ():
            dist.broadcast(tensor, 0)

    def parallel(self, module: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module) if self.is_launched else module
