"""Why a region has to stay a real one, judged from the steps of its first run.

Seen through, its function runs once. Under `checkpoint` it runs twice, and that shows in the
results if it updates a batch norm's statistics, or draws numbers that are not drawn alike again.
Those results may not be what the author meant, but they are what the user has without memfit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from memfit import _torch
from memfit._torch import kernels
from memfit._torch.checkpoints import Request
from memfit.ops import WRITES, op_info, trust
from memfit.runtime.handles import SavedTensor
from memfit.runtime.regions import SHARES_A_WEIGHT, Region
from memfit.runtime.state import CallState
from memfit.tape.call_stack import running_modules
from memfit.tape.recorder import HIDDEN
from memfit.tape.records import Buffer, OpRecord
from memfit.tape.tape import Tape


def module_of(request: Request) -> nn.Module | None:
    function: Any = request.function
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def reason_beforehand(request: Request) -> str | None:
    """A reentrant region's first run is under `no_grad`, where these take other kernels."""
    if not request.is_reentrant:
        return None
    owner = module_of(request)
    owners = running_modules()[:1] if owner is None else [owner]
    for module in (module for each in owners for module in each.modules()):
        is_attention = isinstance(module, nn.MultiheadAttention) and not module.training
        if is_attention or isinstance(module, nn.RNNBase):
            return f"it is reentrant, and {type(module).__name__} rounds otherwise under no_grad"
    return None


def reason_to_stay(state: CallState, region: Region, escaped: Sequence[Tensor]) -> str | None:
    """`escaped` are the tensors with a gradient that leave it other than as its outputs."""
    tape = state.tape
    for op in tape.ops[region.first_step :]:
        # FSDP gathers a unit's weights for backward in any case, and not for a second run.
        if not op.is_fsdps and (reason := _effect_of(op, tape, region)):
            return reason
    saves = [pack.saved for pack in state.packs[region.first_pack :] if pack.saved]
    saves = [saved for saved in saves if saved.handle()]
    if region.collectives not in (None, kernels.collectives_so_far()) and not tape.is_sharded:
        return "it runs a collective"
    if region.python_random and not region.python_random.is_current():
        return "it draws from Python's or NumPy's generator, which a second run would do again"
    if not region.request.preserves_rng and region.has_drawn():
        return "it draws random numbers, and does not preserve the generator's state"
    if any(map(_is_overwritten, saves)):
        return "it overwrites a tensor that it has saved"
    if escaped:
        return "it is reentrant, and a tensor leaves it by another way than as an output"
    if region.request.is_reentrant and any(_shared_reads(tape, region)):
        return SHARES_A_WEIGHT
    if region.has_new_function or _pinned_bytes(saves, region) > _input_bytes(region):
        return "only a second run can bring back much of what it saves"
    return None


def _effect_of(op: OpRecord, tape: Tape, region: Region) -> str | None:
    info, rerun = op_info(op.func), op.own_rerun()
    for (value, _, _), role in zip(op.call[2], op.roles, strict=False):
        first = tape.values[tape.values[value].first]
        if role in WRITES and (first.is_untouched or first.made_at < region.first_step):
            return f"{info.name} writes to a tensor from outside it"
    if rerun and (rerun.generators or (rerun.forward and rerun.forward.has_a_generator)):
        return f"{info.name} draws from a generator that checkpoint does not set back"
    if rerun and rerun.updates_a_statistic:
        return f"{info.name} updates a statistic"
    if any(tape.values[value].must_save == HIDDEN for value in op.outputs):
        return "it has compiled code, which may do anything"
    if trust.is_collective(info.name) or (op.inputs and not (info.is_aten or rerun)):
        return f"{info.name} may have an effect"
    if op.generator or (info.is_random and op.args is None):
        is_own = op.args is None or info.argument("generator", op.args, op.kwargs) is not None
        devices = [generator.device for generator, _ in region.generators]
        if is_own or (op.generator and op.generator.device not in devices):
            return f"{info.name} draws from a generator that checkpoint does not set back"
    return None


def _is_overwritten(saved: SavedTensor) -> bool:
    version = saved.final_version if saved.alias is None else _torch.version_of(saved.alias)
    return version != saved.version


def _trained_reads(tape: Tape, region: Region) -> set[int]:
    """The buffers from outside, apart from its inputs, to which it sends a gradient."""
    inputs = [tape.find(t.untyped_storage()) for t in region.inputs if _torch.is_ordinary(t)]
    reads = (read for op in tape.ops[region.first_step :] for read in op.call[2])
    firsts = {tape.values[value].first for value, _, requires_grad in reads if requires_grad}
    firsts -= {buffer.value.first for buffer in inputs if buffer}
    values = (tape.values[first] for first in firsts)
    return {v.index for v in values if v.is_untouched or v.made_at < region.first_step}


def _shared_reads(tape: Tape, region: Region) -> Iterator[bool]:
    return (tape.values[v].made_at < region.first_step for v in _trained_reads(tape, region))


def weights_of(tape: Tape, region: Region) -> list[Buffer]:
    firsts = _trained_reads(tape, region)
    return [buffer for buffer in tape.by_address.values() if buffer.value.first in firsts]


def _pinned_bytes(saves: Sequence[SavedTensor], region: Region) -> int:
    """Of what it has saved, let go of, and can't replay."""
    buffers = {saved.buffer for saved in saves if saved.need != "shape" and saved.alias is None}
    own = (each for each in buffers if (each.allocated_at or 0) >= region.first_step)
    return sum(buffer.nbytes for buffer in own if buffer.value.must_save)


def _input_bytes(region: Region) -> int:
    """What a real region would hold."""
    return sum(tensor.nbytes for tensor in region.inputs if _torch.is_ordinary(tensor))
