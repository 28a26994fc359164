"""Exporting a model, for a family of input sizes."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.inference.arguments import Arguments, Rebuilt
from memfit.inference.attributes import Attribute
from memfit.inference.export_errors import ExportError, explained, quietly, without_logged_errors
from memfit.inference.fused import FusedCall, fuse
from memfit.inference.side_effects import NewState, SideEffects, SideEffectTracker
from memfit.inference.snapshot import Snapshot
from memfit.layout import Layout

_exporting = threading.Lock()


class _Flat(nn.Module):
    """Takes and returns a list, so that export needs to know nothing of the arguments' form."""

    def __init__(
        self, model: nn.Module, arguments: Arguments, state: Sequence[Attribute], notes: list[Any]
    ) -> None:
        super().__init__()
        self.model = model
        names = [arguments.parts.names[id(each)] for each in arguments.parts.holders]
        # As functions, since export copies and compares the attributes that it can look into.
        self._rebuild = functools.partial(Rebuilt, arguments.forms)
        self._tracker = functools.partial(SideEffectTracker, state=state, names=names)
        self._note = notes.append

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        call = self._rebuild(tensors)
        tracker = self._tracker(self.model, call)
        with tracker.watching():
            leaves, form = _torch.flatten(self.model(*call.args, **call.kwargs))
            side_effects, kept = tracker.side_effects()
        symbols = {str(n) for each in tensors for n in each.shape if isinstance(n, torch.SymInt)}
        if any(name in repr(side_effects) for name in symbols if name.isidentifier()):
            raise ValueError("a size that may vary is kept as text")  # as in a cache's key
        self._note((form, len(leaves), side_effects))
        return [*leaves, *kept]


class Capture:
    def __init__(
        self,
        model: nn.Module,
        arguments: Arguments,
        state: Sequence[Attribute],
        varying: Sequence[Collection[int]],
    ) -> None:
        """`varying` lists for each tensor the dimensions that should take other sizes too."""
        _torch.prepare_fake_mode()
        self.fused: list[FusedCall] = []
        notes: list[tuple[Any, int, SideEffects]] = []
        replica = _replica(model, self.fused)
        for attribute, value in arguments.state.items():
            if isinstance(value, Tensor):  # an input now, and no weight
                attribute.set(replica, None)
        self._flat, tensors = _Flat(replica, arguments, state, notes), arguments.tensors
        dynamic = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in varying]
        try:
            exported = _export(self._flat, tensors, dynamic)
        except ExportError:
            if not any(dynamic):
                raise
            exported = _export(self._flat, tensors, [{} for _ in tensors])
        self.graph_module = exported.graph_module
        self._output_form, self._output_count, self._side_effects = notes[-1]
        targets = [
            spec.target or ""
            for spec in exported.graph_signature.input_specs
            if spec.kind is not torch.export.graph_signature.InputKind.USER_INPUT
        ]
        self.weights = [_getter(model, target, exported.constants) for target in targets]
        """Looked up for each call, so that a weight that has been replaced is seen."""
        self.names = [each if "." in each else "a tensor of the model" for each in targets]
        self.names += [arguments.parts.names[id(tensor)] for tensor in tensors]
        self.lasting = [*range(len(targets)), *(len(targets) + i for i in arguments.parts.held)]

    def finish(self, model: nn.Module, arguments: Arguments, results: list[Any]) -> Any:
        """Does to the model and the arguments what its Python would have, and gives its output."""
        self._side_effects.apply(model, arguments, results[self._output_count :])
        return _torch.unflatten(results[: self._output_count], self._output_form)

    def run_on_fakes(self, layouts: Sequence[Layout | None], mode: Any) -> None:
        with _exporting, without_logged_errors(), torch.no_grad(), _torch.fake_mode():
            fakes = [
                torch.empty_strided(*x[:2], dtype=x.dtype, device=x.device) for x in layouts if x
            ]
            with mode:
                self._flat(fakes)


def _replica(model: nn.Module, fused: list[FusedCall]) -> nn.Module:
    """A copy that shares all tensors. Export swaps weights out, and others may be using them."""
    shared = {id(each): each for each in model.parameters()} | Snapshot(model).tensors
    shared |= {id(each): each for each in model.buffers()}
    try:
        replica = copy.deepcopy(model, shared)
    except Exception:  # it holds a lock, a file or the like
        replica = _shallow_copy(model)
    fuse(replica, model, fused)
    return replica


def _shallow_copy(module: nn.Module) -> nn.Module:
    replica = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(replica)[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    for name, child in module.named_children():
        replica.add_module(name, _shallow_copy(child))
    return replica


def _getter(model: nn.Module, target: str, constants: dict[str, Any]) -> Callable[[], Any]:
    path, _, name = target.removeprefix("model.").rpartition(".")
    with contextlib.suppress(AttributeError):
        owner = model.get_submodule(path)
        if target.startswith("model.") and isinstance(getattr(owner, name), Tensor):
            return functools.partial(getattr, owner, name)
    return functools.partial(constants.__getitem__, target)


def _export(flat: _Flat, tensors: Sequence[Tensor], dynamic: list[Any]) -> Any:
    try:
        with _exporting, quietly(), torch.no_grad():
            examples = _examples(tensors)
            return torch.export.export(flat, (examples,), dynamic_shapes=(dynamic,), strict=False)
    except NewState:
        raise
    except Exception as error:
        raise explained(flat.model, error) from error


def _examples(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each in a storage of its own, since the graph is also for calls in which they are."""
    first = {_torch.address_of(each.untyped_storage()): each for each in reversed(tensors)}
    return [
        _torch.detached(each)  # a view would bring the sizes of its base into the graph
        if first[_torch.address_of(each.untyped_storage())] is each
        else each.new_empty_strided(each.shape, each.stride())
        for each in tensors
    ]
