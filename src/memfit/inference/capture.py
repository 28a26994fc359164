"""Exporting a model, for a family of input sizes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit._torch import thread_contexts
from memfit._torch.backend_flags import with_agreeing_cudnn_precision
from memfit.errors import MemfitError
from memfit.inference.arguments import Arguments, Rebuilt
from memfit.inference.export_errors import ExportError, explained, quietly, without_logged_errors
from memfit.inference.fused import FusedCall, fuse
from memfit.inference.guard import Guard
from memfit.inference.hooks import Hooks, NewLiveHooks
from memfit.inference.side_effects import NewState, SideEffects, SideEffectTracker
from memfit.layout import Layout
from memfit.python_state.attributes import Attribute, root_of
from memfit.python_state.replica import replica_of
from memfit.python_state.running_code import Code
from memfit.utils.collector import without_collecting

_exporting = threading.Lock()


class _Notes(NamedTuple):
    """What a trace finds besides the graph."""

    output_form: Any
    output_count: int
    side_effects: SideEffects
    code: Code
    built_in: list[Tensor]


class _Flat(nn.Module):
    """Takes and returns a list, so that export needs to know nothing of the arguments' form."""

    def __init__(
        self,
        model: nn.Module,
        arguments: Arguments,
        state: Sequence[Attribute],
        hooks: Hooks,
        notes: list[_Notes],
        thread_locals: dict[int, threading.local],
    ) -> None:
        super().__init__()
        self.model = model
        names = [arguments.parts.names[id(each)] for each in arguments.parts.holders]
        # As functions, since export copies and compares the attributes that it can look into.
        self._rebuild = functools.partial(Rebuilt, arguments.forms)
        self._tracker = functools.partial(SideEffectTracker, state=state, names=names)
        self._run = functools.partial(SideEffectTracker.run, hooks=hooks)
        self._note = notes.append
        self._note_thread_locals = thread_locals.update

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        # The collector's callbacks and finalizers would be taken for the model's own code.
        return without_collecting(self._forward, tensors)

    def _forward(self, tensors: list[Tensor]) -> list[Any]:
        call = self._rebuild(tensors)
        tracker = self._tracker(self.model, call)
        try:
            with tracker.watching():
                leaves, form = _torch.flatten(self._run(tracker))
                side_effects, kept = tracker.side_effects()
        finally:
            self._note_thread_locals({id(each): each for each in tracker.thread_locals})
        symbols = {str(n) for each in tensors for n in each.shape if isinstance(n, torch.SymInt)}
        if any(name in repr(side_effects) for name in symbols if name.isidentifier()):
            raise ValueError("a size that may vary is kept as text")  # as in a cache's key
        code, built_in = tracker.watcher.code, tracker.accesses.built_in()
        self._note(_Notes(form, len(leaves), side_effects, code, built_in))
        return [*leaves, *kept]


class Capture:
    def __init__(
        self,
        model: nn.Module,
        arguments: Arguments,
        state: Sequence[Attribute],
        varying: Sequence[Collection[int]],
        thread_locals: dict[int, threading.local],
    ) -> None:
        """`varying` lists for each tensor the dimensions that should take other sizes too.

        `thread_locals` gets those that the forward pass can see, even if the export fails.
        """
        _torch.prepare_fake_mode()
        self.fused: list[FusedCall] = []
        notes: list[_Notes] = []
        replica = replica_of(model)
        fuse(replica, model, self.fused)
        self._hooks = Hooks(model, replica)
        for attribute, value in arguments.state.items():
            # It is an input now, and no weight.
            if isinstance(value, Tensor) and not root_of(attribute.path):
                attribute.set(replica, None)
        self._flat = _Flat(replica, arguments, state, self._hooks, notes, thread_locals)
        tensors = arguments.tensors
        dynamic = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in varying]
        try:
            exported = _export(self._flat, self._hooks, tensors, dynamic)
        except ExportError:
            if not any(dynamic):
                raise
            exported = _export(self._flat, self._hooks, tensors, [{} for _ in tensors])
        self.graph_module = exported.graph_module
        self._output_form, self._output_count, self._side_effects, code, built_in = notes[-1]
        self._hooks.is_exporting = False
        self.guard = Guard(model, code, state, list(self._hooks.live.values()), built_in)
        targets = [
            spec.target or ""
            for spec in exported.graph_signature.input_specs
            if spec.kind is not torch.export.graph_signature.InputKind.USER_INPUT
        ]
        self.weights = [_getter(model, target, exported.constants) for target in targets]
        """Looked up for each call, so that a weight that has been replaced is seen."""
        self.names = [each if "." in each else "a tensor of the model" for each in targets]
        self.names += [arguments.parts.names[id(tensor)] for tensor in tensors]

    def check_live_hooks(self, weights: Sequence[Any]) -> None:
        """After a call on these weights. What a hook has set came too late for the graph."""
        pairs = zip(self.names, self.weights, weights, strict=False)
        replaced = (name for name, weight, used in pairs if weight() is not used)
        for name in itertools.chain(self.guard.changes(named_only=True), replaced):
            raise MemfitError(
                f"A hook that has to run on real tensors has changed {name}, which the forward "
                "pass reads, and optimize_inference can't follow that within a call. Have the "
                "hook return what it computes, or call the model itself."
            )

    @property
    def has_live_hooks(self) -> bool:
        return bool(self._hooks.live)

    def finish(self, model: nn.Module, arguments: Arguments, results: list[Any]) -> Any:
        """Does to the model and the arguments what its Python would have, and gives its output."""
        self._side_effects.apply(model, arguments, results[self._output_count :])
        return _torch.unflatten(results[: self._output_count], self._output_form)

    def run_on_fakes(self, layouts: Sequence[Layout | None], mode: Any) -> None:
        with _tracing(self._hooks), without_logged_errors(), torch.no_grad(), _torch.fake_mode():
            fakes = [
                torch.empty_strided(*x[:2], dtype=x.dtype, device=x.device) for x in layouts if x
            ]
            with mode:
                self._flat(fakes)


@contextlib.contextmanager
def _tracing(hooks: Hooks) -> Iterator[None]:
    with _exporting, with_agreeing_cudnn_precision(), hooks.intercepting_global_hooks():
        # Within `parametrize.cached`, the trace's fake weights would be served to the model.
        depth, cache = thread_contexts.parametrize_cache()
        if depth:
            thread_contexts.set_parametrize_cache(depth, {})
        try:
            yield
        finally:
            if depth:
                thread_contexts.set_parametrize_cache(depth, cache)


def _getter(model: nn.Module, target: str, constants: dict[str, Any]) -> Callable[[], Any]:
    path, _, name = target.removeprefix("model.").rpartition(".")
    with contextlib.suppress(AttributeError):
        owner = model.get_submodule(path)
        if target.startswith("model.") and isinstance(getattr(owner, name), Tensor):
            return functools.partial(getattr, owner, name)
    return functools.partial(constants.__getitem__, target)


def _export(flat: _Flat, hooks: Hooks, tensors: Sequence[Tensor], dynamic: list[Any]) -> Any:
    try:
        with _tracing(hooks), quietly(), torch.no_grad():
            examples = _examples(tensors)
            return torch.export.export(flat, (examples,), dynamic_shapes=(dynamic,), strict=False)
    except NewLiveHooks:
        return _export(flat, hooks, tensors, dynamic)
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
