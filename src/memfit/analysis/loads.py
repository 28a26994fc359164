"""What a dry run of the backward pass finds: see `gradients.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from memfit.analysis.observed import Guess
from memfit.analysis.sweeps import Tiled


class Load(NamedTuple):
    """Gradient and workspace bytes around one node."""

    waiting: int
    running: int
    after: int
    """The most while its results are added to those of other nodes, its saved tensors freed."""
    seconds: float
    workspace: int = 0
    settled: int = 0
    """The part of `running` that ends up in `.grad`."""
    requests: tuple[int, ...] = ()
    """The size of each block that it allocates."""
    marks: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The count of `changes` as it starts, has run, has let go of its gradients, and is done."""
    blocks: tuple[int, ...] = ()
    """Those of the gradients that it takes and returns."""
    tiled: tuple[Tiled, ...] = ()
    spared: int = 0
    """What plain PyTorch holds beyond `running`, for the values that are deferred here."""
    whole_bytes: int = 0
    """Of the deferred gradients that are alive."""
    whole_saved_bytes: int = 0
    """Of the deferred values that it is the last to read."""
    defers: bool = False
    """Whether a deferred gradient is left waiting, which holds saved tensors for a later node."""
    overwrites: int | None = None
    """The saved value that its gradient is written over, if nothing else will read that."""


@dataclass(eq=False)
class Block:
    """The storage of some gradients."""

    nbytes: int
    holders: int = 0
    made_by: int = 0
    """The node's place in the order, from 1."""
    index: int = -1
    size: tuple[int, ...] = ()
    """That of the first gradient in it."""
    causes: tuple[int, ...] = ()
    """The blocks that its node was given."""
    is_for_parameter: bool = False


class DryRun(NamedTuple):
    loads: list[Load]
    """One for each node in `graph.order`."""
    blocks: list[Block]
    changes: list[int]
    """Each allocation as its block's index plus 1, and each release as the negative of that."""
    guesses: list[Guess]
