"""Room on an accelerator for state that the first backward pass will make.

A caching allocator would put that state into the gaps between activations. It then stays there, and
no later step can use those segments whole:

    made in backward    | state  free  state | free  state  free |
    in the reserve      | state  state state | free              |

So the room is taken beforehand. A large tensor's is given back just before its update, and no gap
fits it better. A small one may still land elsewhere, so it is copied into its room afterwards.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from memfit.device import allocated_bytes, backend_of
from memfit.layout import Layout
from memfit.optimizers.footprint import Footprint
from memfit.optimizers.offload import State, can_move, replace_tensors
from memfit.optimizers.partial_step import parameters_of

LARGE = 10
"""From so many unsplit blocks on, a tensor has a segment to itself."""


class Reserve:
    def __init__(self) -> None:
        self._rooms: dict[int, list[UntypedStorage]] = {}
        """By the parameter's id."""
        self._was_filled = False

    def fill(self, optimizer: Optimizer, footprint: Footprint) -> None:
        """Only once: a parameter that has no state after a step may never get any."""
        if self._was_filled:
            return
        self._was_filled = True
        try:
            for p in parameters_of(optimizer):
                is_cached = backend_of(p.device).unsplit_bytes
                if is_cached and p.requires_grad and not optimizer.state.get(p):
                    sizes = footprint.state_sizes(p)
                    self._rooms[id(p)] = [UntypedStorage(size, device=p.device) for size in sizes]
        except torch.OutOfMemoryError:  # a refusal will say what would fit
            self.release()

    def around(self, state: State, parameter: Tensor, update: Callable[[], object]) -> None:
        device = parameter.device
        rooms = self._rooms.pop(id(parameter), [])
        rooms = [
            room for room in rooms if room.device == device and _is_small(room.nbytes(), device)
        ]
        update()

        def moved(tensor: Tensor) -> Tensor:
            for place, room in enumerate(rooms if can_move(tensor, parameter) else ()):
                if room.nbytes() == tensor.nbytes:
                    return Layout.of(tensor).view(rooms.pop(place), 0).copy_(tensor)
            return tensor

        if rooms:
            replace_tensors(state.get(parameter), moved)

    def release(self, *_: object) -> None:
        self._rooms.clear()

    def bytes_on(self, device: torch.device) -> int:
        here = (room for rooms in self._rooms.values() for room in rooms if room.device == device)
        return sum(allocated_bytes(room.nbytes(), device) for room in here)


def doubled_bytes(footprint: Footprint, parameter: Tensor) -> int:
    """Of the state that is there twice at the end of the parameter's first update."""
    sizes, device = footprint.state_sizes(parameter), parameter.device
    return sum(allocated_bytes(size, device) for size in sizes if _is_small(size, device))


def _is_small(nbytes: int, device: torch.device) -> bool:
    return nbytes < LARGE * backend_of(device).unsplit_bytes
