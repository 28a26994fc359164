"""Following FSDP2, which gathers a unit's weights for its forward pass and again for its backward.

An op that reads those weights can be replayed only during that unit's backward. So whatever leaves
a unit must be saved, and no replay ever reaches across its edge.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import UntypedStorage

from memfit import _torch
from memfit.tape.records import Buffer
from memfit.tape.tape import Tape

LEAVES_A_UNIT = "it leaves a module whose weights are sharded"


class Units:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._starts: dict[str, int] = {}

    def leaving(self, args: tuple[Any, ...]) -> Iterator[tuple[Buffer, UntypedStorage]]:
        """Takes a profiler mark's arguments. At the end of a unit, gives what comes out of it."""
        tape, (stage, _, unit) = self._tape, args[0].partition(" ")
        if stage == _torch.FSDP_OPENS:
            tape.is_sharded = True
            self._starts.setdefault(unit, len(tape.ops))
        elif stage == _torch.FSDP_CLOSES:
            start = self._starts.pop(unit, 0)
            for buffer, storage in tape.living():
                made_by = buffer.value.op
                if made_by is not None and made_by >= start and _torch.has_tensors(storage):
                    yield buffer, storage
