"""The tensors that a kernel is measured on: the call's own where they will do, or else made up."""

from __future__ import annotations

from collections.abc import Collection, Iterable, MutableMapping, Sequence

import torch
from torch import Tensor, UntypedStorage

from memfit.layout import Layout
from memfit.ops.scratch import Contents, is_floating, scratch_storage
from memfit.runtime.state import CallState
from memfit.tape.records import TensorRef


class Operands:
    def __init__(self, state: CallState) -> None:
        self._tape = state.tape
        self._real = state.tape.examples | state.cache.sources | state.cache.whole
        for buffer, storage in state.tape.living():
            self._real[buffer.value.index] = storage
        self._lenders = [
            (saved.layout.dtype, self._real[saved.buffer.value.index])
            for saved in (state.live_saves() if state.tiling and state.tiling.exact else ())
            if (handle := saved.handle()) and handle.by_value
            if saved.buffer.value.index in self._real
        ]
        """The logits. A plan may have room for just one tensor so large, so they stand for any."""
        survivors = (buffer.value.index for buffer in state.survivors)
        self._outputs = [self._real[value] for value in survivors if value in self._real]
        self._dtypes = {
            id(self._real[value]): layout.dtype
            for op in self._tape.ops
            for (_, value), layout in zip(op.created, op.layouts, strict=True)
            if value in self._real
        }

    def usable(
        self, refs: list[TensorRef], contents: Contents, written: Collection[int]
    ) -> dict[int, UntypedStorage]:
        """The real data, where it is at hand and will do."""
        real = {ref.value: self._real[ref.value] for ref in refs if ref.value in self._real}
        for ref in refs:
            # A recurrent kernel's backward writes to the bytes that its forward saved.
            is_workspace = ref.layout.dtype == torch.uint8 and not self._is_given(ref.value)
            is_changed = ref.value in written or is_workspace
            is_short = ref.value in real and real[ref.value].nbytes() < _reach(ref)
            if is_changed or is_short or contents.applies_to(ref.layout):
                real.pop(ref.value, None)
        return real

    def _is_given(self, value: int) -> bool:
        """As a quantized weight is."""
        return self._tape.values[value].is_untouched or value in self._tape.examples

    def storages(
        self, refs: list[TensorRef], contents: Contents, written: Collection[int] = ()
    ) -> tuple[dict[int, UntypedStorage], int]:
        """Real data or else scratch for each value, and the bytes of the scratch."""
        storages, scratch_bytes = self.usable(refs, contents, written), 0
        # Where a value is read in two dtypes, noise would make wild indices.
        for ref in sorted(refs, key=lambda ref: is_floating(ref.layout)):
            if ref.value not in storages:
                nbytes = max(_reach(other) for other in refs if other.value == ref.value)
                is_written = ref.value in written or contents.applies_to(ref.layout)
                may_borrow = contents.takes_any_float and not is_written
                if may_borrow:
                    storages[ref.value] = self._read_only(ref.layout, nbytes, storages.values())
                else:
                    storages[ref.value] = scratch_storage(ref.layout, nbytes)
                scratch_bytes += nbytes
        for ref in refs:
            contents.fill(ref.layout.view(storages[ref.value], ref.offset))
        return storages, scratch_bytes

    def shared_storages(
        self, refs: list[TensorRef], shared: MutableMapping[int, UntypedStorage]
    ) -> dict[int, UntypedStorage]:
        """Real data, or else scratch, which is taken from `shared` and added to it."""
        storages = self.usable(refs, Contents(), ())
        for ref in refs:
            if ref.value not in storages:
                if (storage := shared.get(ref.value)) is None:
                    nbytes = self._tape.values[ref.value].nbytes
                    in_use = [*storages.values(), *shared.values()]
                    storage = shared[ref.value] = self._read_only(ref.layout, nbytes, in_use)
                storages[ref.value] = storage
        return storages

    def gradient_like(self, layout: Layout) -> Tensor:
        """For a formula that may write over it, and so must not be given an output."""
        lent = self.lent(layout, layout.span)
        return layout.view(scratch_storage(layout, layout.span) if lent is None else lent)

    def gradients_to_read(
        self, layouts: Sequence[Layout | None], in_use: Iterable[UntypedStorage]
    ) -> list[Tensor | None]:
        in_use, gradients = list(in_use), list[Tensor | None]()
        for layout in layouts:
            if layout is not None:
                in_use.append(self._read_only(layout, layout.span, in_use))
            gradients.append(layout and layout.view(in_use[-1]))
        return gradients

    def _read_only(
        self, layout: Layout, nbytes: int, in_use: Iterable[UntypedStorage]
    ) -> UntypedStorage:
        """The call's outputs serve where they can, since a plan may count on their being freed."""
        if (lent := self.lent(layout, nbytes)) is not None:
            return lent
        taken = set(map(id, in_use))
        for storage in self._outputs if is_floating(layout) else ():
            form = self._dtypes.get(id(storage)), storage.device, storage.nbytes()
            if id(storage) not in taken and form == (layout.dtype, layout.device, nbytes):
                return storage
        return scratch_storage(layout, nbytes)

    def lent(self, layout: Layout, nbytes: int) -> UntypedStorage | None:
        for dtype, storage in self._lenders:
            if (dtype, storage.device, storage.nbytes()) == (layout.dtype, layout.device, nbytes):
                return storage if is_floating(layout) else None
        return None


def _reach(ref: TensorRef) -> int:
    return ref.offset * ref.layout.dtype.itemsize + ref.layout.span
