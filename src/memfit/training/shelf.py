"""The tensors that one call has at hand, and carrying out a schedule's steps on them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from torch import Tensor, UntypedStorage

from memfit.errors import OverwrittenError
from memfit.plan import schedule
from memfit.plan.simulator import Step
from memfit.rules import Codec
from memfit.tape.replay import replay
from memfit.tape.tape import Tape
from memfit.tape.values import Op, refs_in
from memfit.training.handles import Checksum, Witness


class UncodableError(Exception):
    """A schedule asked for a code that this call's data does not allow."""

    def __init__(self, value: int) -> None:
        self.value = value


class Shelf:
    """All tables go by the value's index."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.whole: dict[int, UntypedStorage] = {}
        self.codes: dict[int, tuple[Codec, Tensor]] = {}
        self.sources: dict[int, UntypedStorage] = {}
        """Weights and inputs. They cost nothing to hold, so plans don't know of them."""
        self.witnesses: dict[int, dict[Hashable, Witness | Checksum]] = {}
        """For the values that others can still write to."""

    def encode(self, value: int, codec: Codec | None) -> bool:
        code = codec.encode(self.whole[value]) if codec else None
        if codec is None or code is None:
            return False
        self.codes[value] = codec, code
        return True

    def decode(self, value: int) -> UntypedStorage:
        codec, code = self.codes[value]
        return codec.decode(code, self.tape.values[value].nbytes)

    def carry_out(
        self, steps: Iterable[Step], needs: Iterable[int], codec_for: Callable[[int], Codec | None]
    ) -> dict[int, UntypedStorage]:
        """Run the steps that lead up to one node. Returns the storages that it needs."""
        served: dict[int, UntypedStorage] = {}
        for step in steps:
            if step.kind == schedule.REPLAY:
                self._replay(self.tape.ops[step.subject], step)
            elif step.kind == schedule.DECODE:
                self.whole[step.subject] = self.decode(step.subject)
            elif step.kind == schedule.LEND:
                served[step.subject] = self.decode(step.subject)
            elif step.kind == schedule.RUN:
                served |= {value: self.whole[value] for value in needs if value not in served}
            elif step.kind == schedule.ENCODE and not self.encode(
                step.subject, codec_for(step.subject)
            ):
                raise UncodableError(step.subject)
            for value in step.frees:
                self.whole.pop(value, None)
                self.witnesses.pop(value, None)
            for value in step.code_frees:
                self.codes.pop(value, None)
        return served

    def _replay(self, op: Op, step: Step) -> None:
        storages = {value: self._checked(value, op) for value in op.inputs}
        for old, _ in op.written:
            if old in step.frees:
                del self.whole[old]
            else:
                storages[old] = storages[old].clone()
        for value, storage in replay(op, storages).items():
            if value not in step.discards:
                self.whole[value] = storage

    def _checked(self, value: int, op: Op) -> UntypedStorage:
        storage = self.sources[value] if value in self.sources else self.whole[value]
        witnesses = self.witnesses.get(value)
        if witnesses and (
            any(witness.moved for witness in witnesses.values())
            or storage.nbytes() < self.tape.values[value].nbytes
        ):
            layout = next(ref.layout for ref in refs_in(op) if ref.value == value)
            raise OverwrittenError(
                f"Backward has to replay {op.func}, but its input [{layout.dtype} "
                f"{list(layout.size)}] was modified in place or freed after it was read. Change "
                "it after the backward pass, give the model a copy, or pass recompute=False."
            )
        return storage
