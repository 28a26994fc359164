"""The shares of what a backward op makes from other shares."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from memfit import _torch
from memfit.ops import kinds
from memfit.ownership.calls import OpCall, Place, read_through_storage
from memfit.samples.batch import Pick
from memfit.samples.outers import Outer
from memfit.samples.shares import Owned, Shares

_KEEPS_NORMS = kinds.COPIES | kinds.RESHAPES | kinds.MOVES


class Derived(Shares):
    """Backward ops are linear, so this holds for any op. Subclasses know quicker ways."""

    def __init__(
        self, call: OpCall, operands: dict[int, Shares], result: Tensor, place: int
    ) -> None:
        """`operands` go by the ids of the call's tensors. `place` is among the op's results."""
        super().__init__(result, next(iter(operands.values())).batch)
        self.operands = list(operands.values())
        self.call, self.place = call.with_tensors(lambda x: operands.get(id(x), x)), place
        self._hold([*self.call.tensors, *self.operands])

    def weighted(self, weights: Tensor) -> Tensor:
        return self._run(*(operand.weighted(weights) for operand in self.operands))

    def of(self, pick: Pick) -> Tensor:
        if self._starts_from_owners:
            return super().of(pick)
        stacks = [operand.of(pick) for operand in self.operands]
        if (whole := self._all_at_once(stacks)) is not None:
            return whole
        return torch.stack([self._run(*each) for each in zip(*stacks, strict=True)])

    def bytes_each(self) -> int:
        if self._starts_from_owners:
            return super().bytes_each()
        own = 0 if self.call.name in ("t", "permute", "detach") else 2 * self.nbytes
        return own + sum(operand.bytes_each() for operand in self.operands)

    def parts(self) -> list[Shares]:
        if self.call.name in _KEEPS_NORMS and self._is_linear_in_each_once():
            return [part for operand in self.operands for part in operand.parts()]
        return [self]

    def outers(self) -> list[Outer] | None:
        if self.call.name not in kinds.COPIES | {"t"} or not (found := self.operands[0].outers()):
            return None
        return [outer.transposed() for outer in found] if self.call.name == "t" else found

    @property
    def _starts_from_owners(self) -> bool:
        return any(isinstance(operand, Owned) for operand in self.operands)

    def _is_linear_in_each_once(self) -> bool:
        leaves = _torch.flatten(self.call.args)[0]
        return sum(isinstance(leaf, Shares) for leaf in leaves) == len(self.operands)

    def _all_at_once(self, stacks: list[Tensor]) -> Tensor | None:
        """For the common ops. `vmap` does not work beneath a dispatch mode."""
        call, first = self.call, stacks[0]
        if call.name in kinds.RESHAPES:
            return first.reshape(len(first), *self.shape)
        if call.name in kinds.COPIES:
            return first.to(self.device, self.dtype)
        if call.name == "t":
            return first.mT if first.dim() == 3 else first
        if call.name == "permute":
            return first.permute(0, *(dim % len(self.shape) + 1 for dim in call["dims"]))
        if call.info.name in ("add", "sub", "mul", "div", "neg"):
            ones = [[1] * (len(self.shape) + 1 - each.dim()) for each in stacks]
            pairs = zip(stacks, ones, strict=True)
            aligned = (x.reshape(len(x), *pad, *x.shape[1:]) for x, pad in pairs)
            return self._run(*aligned).to(self.dtype)
        if call.name in ("cat", "stack", "slice", "select") and not call.tensors:
            dim = call["dim"] + (call["dim"] >= 0)
            return self._run(*stacks, call=call.with_arguments(dim=dim))
        return None

    def _run(self, *values: Tensor, call: OpCall | None = None) -> Tensor:
        self._check()
        call, by_id = call or self.call, dict(zip(map(id, self.operands), values, strict=True))
        if call.name in kinds.RESHAPES:  # the strides may be other ones
            return values[0].reshape(self.shape)
        if call.has("output_mask"):
            mask = [place == self.place for place in range(len(call["output_mask"]))]
            call = call.with_arguments(output_mask=mask)
        leaves, structure = _torch.flatten((call.args, call.kwargs))
        args, kwargs = _torch.unflatten([by_id.get(id(leaf), leaf) for leaf in leaves], structure)
        if self.call.info.name.endswith("_"):
            args = args[0].clone(), *args[1:]
        elif "out" in kwargs:
            kwargs["out"] = kwargs["out"].clone()
        results: Any = call.func(*args, **kwargs)
        result: Tensor = results if isinstance(results, Tensor) else results[self.place]
        return result.to_dense() if result.is_sparse else result


class Strided(Shares):
    """What lies at one place of a storage, after other shares were written to theirs."""

    def __init__(self, target: Tensor, sources: list[tuple[Tensor, Shares]]) -> None:
        super().__init__(target, sources[0][1].batch)
        self._target, self._places = Place.of(target), [Place.of(x) for x, _ in sources]
        self._sources = [shares for _, shares in sources]
        self._hold(self._sources)

    def weighted(self, weights: Tensor) -> Tensor:
        values = [source.weighted(weights) for source in self._sources]
        return read_through_storage(self._target, self._places, values)
