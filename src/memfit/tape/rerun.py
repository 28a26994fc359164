"""What a replay of a kernel from outside ATen needs beside its tensors.

Such a kernel may be Python code that draws a seed, or looks at autocast. So each run notes the
state that it started from. Unless its source is known, it also leaves fingerprints of its results,
and a replay that gives other bits raises before any gradient has read them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.device.fingerprint import Fingerprint, checksum_bytes, fingerprint_of
from memfit.errors import MemfitError
from memfit.layout import Layout
from memfit.ops import settings, trust
from memfit.ops.context_snapshot import ContextSnapshot
from memfit.ops.random_state import RandomState
from memfit.tape.replay import returned_tensors

if TYPE_CHECKING:
    from memfit.tape.functions import Forward

OTHER_BITS = "it has given other bits when it ran again"


class Rerun:
    """For one step of one call. The call's tape owns it, since it may hold weights.

    One that holds nothing of its call also serves later ones: see `Trace.shared_reruns`.
    """

    def __init__(
        self,
        kernel: Any,
        random: RandomState,
        context: ContextSnapshot | None,
        forward: Forward | None,
    ) -> None:
        """`kernel` is the op, or else the `Function` of this `forward`."""
        self.kernel, self.forward = kernel, forward
        self.random, self._context = random, context
        self.copies: dict[int, Tensor] = {}
        """By their position, the tiny operands as it found them, such as a running maximum."""
        self.generators: list[torch.Generator] = []
        """Copies of those among a custom op's arguments."""
        self.autocast: dict[str, torch.dtype] = {}
        """For a custom op, the dtype for each kind of device on which it has run under autocast."""
        self.updates_a_statistic = False
        self.written: Sequence[int] = ()
        """The positions of the operands that it writes to. They count as its last results."""
        self._fingerprints: dict[int, Fingerprint] = {}

    @property
    def nbytes(self) -> int:
        """What it holds on an accelerator."""
        held = [*self._fingerprints.values(), *self.copies.values()]
        return sum(map(checksum_bytes, held))

    def note_results(self, results: Sequence[Tensor], positions: Iterable[int]) -> None:
        self._fingerprints = {position: _fingerprint(results[position]) for position in positions}

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """With the step's arguments. No generator moves."""
        given = returned_tensors([*args, *kwargs.values()])
        for position, copy in self.copies.items():
            given[position] = copy.clone()

        def work() -> list[Tensor]:
            if self.forward:
                return self.forward.run_again(given)
            copies = (generator.clone_state() for generator in self.generators)
            own = [
                next(copies) if type(arg) is torch.Generator else arg
                for arg in (*args, *kwargs.values())
            ]
            named = dict(zip(kwargs, own[len(args) :], strict=True))
            return returned_tensors(self.kernel(*own[: len(args)], **named))

        def run(undo: settings.Undo) -> list[Tensor]:
            self.random.restore(undo)
            if self._context:
                self._context.restore(0, undo)
            return work()

        return [*settings.with_undo(run), *(given[position] for position in self.written)]

    def repeats(self, results: Sequence[Tensor], may_wait: bool) -> bool:
        """Without `may_wait`, other bits on an accelerator fail an assertion there."""
        for position, before in self._fingerprints.items():
            now: Any = _fingerprint(results[position]) if position < len(results) else None
            if not (isinstance(before, Tensor) and isinstance(now, Tensor)):
                is_same = now == before
            elif may_wait or now.shape != before.shape:
                is_same = torch.equal(now, before)
            else:
                is_same = True
                _torch.assert_on_device((now == before).all(), f"memfit: {self._complaint()}")
            if is_same is not True:
                return False
        return True

    def verify(self, results: Sequence[Tensor], may_wait: bool) -> None:
        if not self.repeats(results, may_wait):
            trust.distrust(self.kernel, OTHER_BITS)
            raise MemfitError(self._complaint())

    def _complaint(self) -> str:
        if self.forward:
            way_out = "Don't pass it to memfit.replayable, and keep it out of checkpoint regions"
        else:
            way_out = "Give it the tag torch.Tag.nondeterministic_bitwise"
        return (
            f"{trust.name_of(self.kernel)} gave other bits when backward ran it again, so this "
            "step has no right gradient. It may depend on state that has changed since the "
            f"forward pass, or add in no fixed order. {way_out}, or pass recompute=False."
        )


def _fingerprint(tensor: Tensor) -> Fingerprint:
    return fingerprint_of(tensor, Layout.of(tensor), int(tensor.storage_offset()))
