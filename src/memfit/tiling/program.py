"""A sweep as one op, from the leaves' tensors to the results.

To the tape it is an op like any other, so it is planned, guarded and replayed as they are. The
steps go by the number of their *program*, from which all sizes and other numbers are taken out. So
a call at a new length runs the same op with other arguments, and follows the same plan.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch.subclasses import below_autograd
from memfit.layout import Layout
from memfit.tiling.expressions import Call, Expression, Leaf, Step, walk
from memfit.tiling.steps import steps_for
from memfit.tiling.sweep import Sweep


class _Slot(NamedTuple):
    """An argument that is the expression of this index, or else the next number of a type."""

    source: int | type


class _Instruction(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    output: int


class _Program(NamedTuple):
    """The leaves have the first indices, and each instruction the next."""

    instructions: tuple[_Instruction, ...]
    roots: tuple[int, ...]


class Arguments(NamedTuple):
    """Those of the op, after its tensors."""

    region: str
    program: int
    sizes: Sequence[int]
    numbers: Sequence[float]
    scale: float
    device: torch.device


_programs: list[_Program] = []
_numbers: dict[_Program, int] = {}
_lock = threading.Lock()


def arguments_for(roots: Sequence[Step], region: str, scale: float) -> tuple[list[Leaf], Arguments]:
    expressions = walk(*roots)
    leaves = [each for each in expressions if isinstance(each, Leaf)]
    steps = [each for each in expressions if isinstance(each, Step)]
    index = {each: place for place, each in enumerate([*leaves, *steps])}
    taken: dict[type, list[Any]] = {int: [], float: []}

    slot = functools.partial(_with_slots, index=index, taken=taken)
    instructions = tuple(
        _Instruction(s.call.func, slot(s.call.args), slot([*s.call.kwargs.items()]), s.output)
        for s in steps
    )
    program = _Program(instructions, tuple(index[root] for root in roots))
    with _lock:
        if (number := _numbers.setdefault(program, len(_programs))) == len(_programs):
            _programs.append(program)
    sizes, numbers = tuple(taken[int]), tuple(taken[float])
    return leaves, Arguments(region, number, sizes, numbers, float(scale), roots[0].layout.device)


def _with_slots(arg: Any, index: Mapping[Expression, int], taken: dict[type, list[Any]]) -> Any:
    if isinstance(arg, list | tuple):
        return tuple([_with_slots(each, index, taken) for each in arg])
    if type(arg) in taken:
        taken[type(arg)].append(arg)
        return _Slot(type(arg))
    return _Slot(index[arg]) if isinstance(arg, Expression) else arg


@functools.lru_cache(maxsize=256)
def sweep_of(layouts: tuple[Layout, ...], arguments: Arguments) -> tuple[list[Leaf], Sweep]:
    leaves, program = list(map(Leaf, layouts)), _programs[arguments.program]
    made: list[Any] = [*leaves]
    remaining: dict[Any, Any] = {int: iter(arguments.sizes), float: iter(arguments.numbers)}

    def filled(slot: _Slot) -> Any:
        return made[slot.source] if isinstance(slot.source, int) else next(remaining[slot.source])

    for func, args, kwargs, output in program.instructions:
        call = Call(func, args, dict(kwargs)).mapped(filled, _Slot)
        made.append(steps_for(call, arguments.device)[output])
    return leaves, Sweep([made[root] for root in program.roots], arguments.scale)


def run_sweep(
    sweep: Sweep, tensors: Mapping[Leaf, Tensor], into: Tensor | None = None
) -> list[Tensor]:
    with below_autograd(), _torch.without_autocast(), _torch.without_torch_function():
        return sweep.run(tensors, into)


@_torch.never_compiled
def _kernel(tensors: list[Tensor], *others: Any) -> list[Tensor]:
    given: list[Any] = [tuple(each) if type(each) is list else each for each in others]
    arguments = Arguments(*given)
    leaves, sweep = sweep_of(tuple(map(Layout.of, tensors)), arguments)
    return run_sweep(sweep, dict(zip(leaves, tensors, strict=True)))


_library = torch.library.Library("memfit", "FRAGMENT")
_library.define(
    "tiled(Tensor[] leaves, str region, int program, int[] sizes, float[] numbers, float scale, "
    "Device device) -> Tensor[]"
)
_library.impl("tiled", _kernel, "CompositeExplicitAutograd")
TILED = torch.ops.memfit.tiled.default
