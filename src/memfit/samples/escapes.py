"""Under a clip, notices values of the batch that leave torch for Python and come back.

A Python number does not say where it came from. So once a program has read a statistic, a number
that it gives to an op is trusted only if it could not have been made from that:

    spread = x.std().item()    # harmless so far, and all that a log does
    loss / steps               # `steps` was there before the read, and is trusted
    x / (spread + 1e-6)        # a new number, so the result counts as mixed

A read concerns the module call in which it happens, or the code around the model. Other calls share
in it only if they are given a new number.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from memfit.device import HOST
from memfit.ops import kinds
from memfit.ownership import owners
from memfit.ownership.calls import OpCall, holds_whole_numbers
from memfit.samples import constants
from memfit.samples.constants import Constants
from memfit.samples.guesses import TensorState
from memfit.samples.marks import Kind, Mark, Mixed, Owners, is_kind
from memfit.samples.python_calls import PythonCalls

LARGEST_KEPT = 2**16
"""A tensor of up to so many elements is recognized when its values come back."""
_NUMBER_ADVICE = (
    "Keep the statistic a tensor, without item(), tolist(), len() or NumPy. If it is only logged, "
    "read it after backward()."
)
_BRANCH_ADVICE = (
    "Choose for each sample, with torch.where. If it is only a check, make it after backward()."
)
_BELOW, _ABOVE = ("lt", "le"), ("gt", "ge")


@dataclass
class _Reads:
    older: Constants
    where: str
    statistics: set[float] = field(default_factory=set)
    has_counts: bool = False
    """Whether whole numbers of the data were read, from which round numbers are easily made."""
    samples: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Tensors that were read, with their owners."""


class Escapes:
    def __init__(self, size: int, model: nn.Module) -> None:
        self._size, self._model = size, model
        self._calls: list[_Reads | None] = [None]
        """For the code around the model, and for each running module."""
        self._sizes = {size}
        self._extremes: Any = WeakIdKeyDictionary()
        """Results of `max` and `min`, with the comparisons that then hold for every sample."""
        self._verdicts: Any = WeakIdKeyDictionary()
        """Tensors that say which side of a threshold samples lie on."""
        self._found: Any = WeakIdKeyDictionary()
        self._branch: Mixed | None = None

    def note_input(self, tensor: Tensor) -> None:
        """Its sizes are no statistic."""
        shape = tensor.shape
        self._sizes.update(math.prod(shape[a:b]) for b in range(len(shape) + 1) for a in range(b))

    def enter(self, module: nn.Module, arguments: Any) -> None:
        reads = self._calls[-1]
        is_shared = reads is not None and (
            any(self._is_new(reads, x, True, None) for x in constants.values_in(arguments))
            or any(self._is_new(reads, x, False, None) for x in constants.values_in(vars(module)))
        )
        self._calls.append(reads if is_shared else None)

    def leave(self, output: Any) -> None:
        reads = self._calls.pop() if len(self._calls) > 1 else None
        if reads and not self._calls[-1] and list(constants.values_in(output)):
            self._calls[-1] = reads

    # What Python reads

    def read_values(self, tensor: Tensor, mark: Mark, where: str, caller: FrameType) -> None:
        reads = self._reads(where, caller)
        if not mark.is_learned and holds_whole_numbers(tensor):
            reads.has_counts = True
        if isinstance(mark, Mixed) and tensor.numel() == 1 and not tensor.is_complex():
            reads.statistics.add(tensor.item())
        elif isinstance(mark, Owners) and tensor.numel() <= LARGEST_KEPT:
            reads.samples.append((tensor.detach().to(HOST, copy=True), mark.numbers))

    def read_sizes(self, tensor: Tensor, mark: Mark, where: str, caller: FrameType) -> None:
        """For a tensor whose size is a count, such as that of the rows which a mask has picked."""
        dims = owners.varying(mark.numbers) if isinstance(mark, Owners) else range(tensor.dim())
        reads = self._reads(where, caller)
        reads.has_counts = True
        reads.statistics.update([tensor.numel(), *(tensor.shape[dim] for dim in dims)])

    def has_found_size(self, tensor: Tensor) -> bool:
        """As the result of `unique` has."""
        return tensor in self._found

    def read_truth(self, tensor: Tensor, mark: Mark, where: str) -> None:
        """A test of masks, or for NaN, is let go: it is a shortcut or a check."""
        if isinstance(mark, Mixed) and tensor in self._verdicts:
            where = f"A Python branch on a statistic {where}"
            self._branch = self._branch or Mixed(where, advice=_BRANCH_ADVICE)

    def _reads(self, where: str, caller: FrameType) -> _Reads:
        reads = self._calls[-1] = self._calls[-1] or _Reads(Constants(caller, self._model), where)
        return reads

    def follow(self, call: OpCall, states: dict[int, TensorState], result: Tensor) -> None:
        """Finds the results on which a sample alone might branch otherwise than its batch."""
        if call.info.has_data_dependent_shape:
            self._found[result] = True
        if call.name in ("max", "amax", "min", "amin") and len(call.tensors) == 1:
            self._extremes[result] = _BELOW if "max" in call.name else _ABOVE
        if result.is_floating_point() or not result.numel():
            return
        if call.name in _BELOW + _ABOVE and self._is_threshold(call, states, result):
            self._verdicts[result] = True
        elif any(x in self._verdicts for x in call.tensors):
            is_single = result.numel() == 1
            if call.name == "all" and is_single and result:
                return
            if call.name in ("any", "sum") and is_single and not result:
                return
            self._verdicts[result] = True

    def _is_threshold(self, call: OpCall, states: dict[int, TensorState], result: Tensor) -> bool:
        first = call.tensors[0]
        is_extreme = result.numel() == 1 and first in self._extremes
        if is_extreme and (call.name in self._extremes[first]) == bool(result):
            return False
        for operand in (x for x in call.tensors if id(x) in states):
            mark = states[id(operand)].mark()
            if is_kind(mark, Kind.COUNT) and isinstance(mark, Mixed) and mark.is_whole:
                if len(call.tensors) == 1 and call["other"] not in (0, 1, *self._sizes):
                    return True
            elif operand.is_floating_point() and (
                isinstance(mark, Mixed) or not holds_whole_numbers(operand)
            ):
                return True
        return False

    # What comes back

    def leak_into(
        self, call: OpCall, states: dict[int, TensorState], python: PythonCalls
    ) -> Mixed | None:
        if self._branch and states:
            return self._branch
        if call.name == "arange":  # it takes a size
            return None
        if python.converted and any(each in python.converted for each in call.scalars()):
            return Mixed(f"A statistic that {call.name} takes as a number", advice=_NUMBER_ADVICE)
        if not (reads := self._calls[-1]):
            return None
        given, caller = python.given(), python.caller
        is_scaling = call.name in kinds.SCALINGS
        if call.name == "lift_fresh":
            is_new = self._is_new_tensor(reads, call.tensors[0], given, caller)
        else:
            is_new = any(
                self._is_new(reads, number, is_scaling, caller)
                and not _is_own(reads, number, states)
                for number in call.scalars()
                if any(each == number for each in given if isinstance(each, constants.Number))
            )
        if not is_new:
            return None
        where = f"A Python value, made after the batch was read {reads.where},"
        return Mixed(where, advice=_NUMBER_ADVICE)

    def _is_new_tensor(self, reads: _Reads, tensor: Tensor, given: list[Any], caller: Any) -> bool:
        values = tensor.to(HOST)
        if any(x.shape == values.shape and (x == values).all() for x, _ in reads.samples):
            return False  # data, as it was before it was read
        if not given:  # `from_numpy` is no function that a mode sees
            return not reads.older.has_memory(tensor)
        return any(self._is_new(reads, each, True, caller) for each in given)

    def _is_new(self, reads: _Reads, value: Any, is_scaling: bool, caller: Any) -> bool:
        if not isinstance(value, constants.Number):
            return not reads.older.has_array(value)
        if value in (0, 1, -1) or not math.isfinite(value):
            return False
        forms = float(value), 1 / float(value)
        is_named = value == self._size or any(reads.older.is_named_by(caller, x) for x in forms)
        if any(math.isclose(x, y, rel_tol=1e-6) for x in forms for y in reads.statistics):
            return not is_named
        if is_named or any(x in self._sizes for x in forms):
            return False
        # Some variable holds almost any small whole number, so there it takes a name.
        if any(reads.older.has(x, caller) for x in forms if not x.is_integer()):
            return False
        is_round = float(value).is_integer() or value == float(f"{value:.4g}")
        return not is_round or (is_scaling and reads.has_counts)


def _is_own(reads: _Reads, number: float, states: dict[int, TensorState]) -> bool:
    """As where a loop over the samples divides each one's loss by its length."""
    marks = [state.mark() for state in states.values()]
    if not marks or not all(isinstance(x, Owners) and x.numbers.numel() == 1 for x in marks):
        return False
    assert isinstance(marks[0], Owners)
    sample = marks[0].numbers.reshape(())
    return any(((x == number) & (whose == sample)).any() for x, whose in reads.samples)
