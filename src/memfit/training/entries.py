"""Covering an optimized model when it is not entered through the `forward` that memfit has set.

    model.forward = other       then `model(x)` is the call, with all that is around `forward`
    model.decode(z)             a call of its own, under the model's settings
    model.encoder(x)            the same
    F.linear(x, model.weight)   is not seen, so the first backward pass warns

Inside a call, all of these step aside.
"""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit._torch import nn_modules
from memfit._torch.dynamo import skipped
from memfit.compile.calls.calls import current_call
from memfit.compile.calls.entry import run_call
from memfit.compile.calls.runner import CompilingRunner
from memfit.runtime.forward import inside_a_call
from memfit.training.owners import Bound, Owner, Transient
from memfit.utils.nested import tensors_in

WATCHED = 16
"""About so many parameters have a hook until the first call, besides one of each submodule."""
RunnerOf = Callable[[nn.Module], CompilingRunner | None]


def _starts_a_call(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """`checkpoint` runs a part again in backward, where the first run has been planned for."""
    if not torch.is_grad_enabled() or _torch.in_backward() or inside_a_call() or current_call():
        return False
    # A frozen part has no backward pass, and recording it would only cost time.
    tensors = itertools.chain(tensors_in((args, kwargs)), module.parameters())
    return any(tensor.requires_grad for tensor in tensors)


class CallEntry:
    """Stands between `module(...)` and the module's hooks, for a model or one of its parts."""

    def __init__(self, module: nn.Module, model: nn.Module, runner_of: RunnerOf) -> None:
        self._module, self.model = weakref.ref(module), weakref.ref(model)
        self._runner_of = runner_of

    @skipped
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return nn_modules.call(self._module(), *args, **kwargs)  # type: ignore[arg-type]
        module = self._called_module()
        if (runner := self._runner_for(module, args, kwargs)) is None:
            return nn_modules.call(module, *args, **kwargs)
        call = functools.partial(nn_modules.call, module)
        return run_call(runner, call, self.model(), args, kwargs)

    @_torch.never_compiled
    def _called_module(self) -> Any:
        """A copy of the module's `__dict__` has this very object, and must run itself."""
        caller = sys._getframe(2)
        return caller.f_locals["self"] if caller.f_code is _torch.MODULE_CALL else self._module()

    @_torch.never_compiled
    def _runner_for(self, module: nn.Module, args: Any, kwargs: Any) -> CompilingRunner | None:
        # An optimized `forward` that is still in its place starts the call itself.
        if isinstance(vars(module).get("forward"), Bound) or module is not self._module():
            return None
        model = self.model()
        if model is None or not _starts_a_call(module, args, kwargs):
            return None
        return self._runner_of(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class MethodEntry(Transient):
    """In the model's `__dict__`, in front of a method of its class."""

    __slots__ = ("_name", "_owner", "_runner_of")

    def __init__(self, model: nn.Module, name: str, runner_of: RunnerOf) -> None:
        self._owner, self._name, self._runner_of = Owner(model), name, runner_of

    @skipped
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._owner()
        method = getattr(type(model), self._name)
        if torch.compiler.is_compiling() or not (runner := self._runner_for(args, kwargs)):
            return method(model, *args, **kwargs)
        return run_call(runner, MethodType(method, model), model, args, kwargs)

    @_torch.never_compiled
    def _runner_for(self, args: Any, kwargs: Any) -> CompilingRunner | None:
        """One that is given no data may set the model up, or load it."""
        model = self._owner()
        if not _starts_a_call(model, args, kwargs):
            return None
        has_data = any(type(each) is not nn.Parameter for each in tensors_in((args, kwargs)))
        return self._runner_of(model) if has_data else None

    @property
    def owner(self) -> Owner:
        return self._owner

    def bound_to(self, twin: nn.Module) -> Self:
        return type(self)(twin, self._name, self._runner_of)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        model = self._owner()
        return MethodType(getattr(type(model), self._name), model)

    def __getattr__(self, name: str) -> Any:
        """Frameworks look at a method's `__code__`, `__func__` and the like."""
        # Dynamo guards an object's `__dict__` in C, where this method is not asked.
        if name in self.__slots__ or name in ("__deepcopy__", "__setstate__", "__dict__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner(), self._name)


class Entries:
    """All that has been put on one model. It holds no module."""

    def __init__(
        self,
        model: nn.Module,
        parts: Sequence[nn.Module],
        methods: Sequence[str],
        runner_of: RunnerOf,
    ) -> None:
        self._model, self._parts = weakref.ref(model), [weakref.ref(part) for part in parts]
        self.methods, self._hooks = list(methods), list[Any]()
        for module in (model, *parts):
            known = vars(module).get(nn_modules.CALL_OVERRIDE)
            is_free = known is None or isinstance(known, CallEntry)
            if is_free and (module is model or runner_of(module) is None):
                vars(module)[nn_modules.CALL_OVERRIDE] = CallEntry(module, model, runner_of)
        vars(model).update({name: MethodEntry(model, name, runner_of) for name in methods})

    def parts(self) -> list[nn.Module]:
        return [part for reference in self._parts if (part := reference()) is not None]

    def watch(self, model: nn.Module) -> None:
        """Until the first call, for a backward pass that reaches its parameters."""
        trained = [p for p in model.parameters() if _can_be_watched(p)]
        chosen = trained[:: max(len(trained) // WATCHED, 1)]
        for child in list(model.children())[:WATCHED]:
            chosen += [p for p in child.parameters() if _can_be_watched(p)][:1]
        hook = functools.partial(_warn_of_a_pass, weakref.ref(self), type(model).__name__)
        self._hooks = [p.register_hook(hook) for p in {id(p): p for p in chosen}.values()]

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def remove(self) -> None:
        self.stop_watching()
        model = self._model()
        for module in (model, *self.parts()) if model is not None else ():
            entry = vars(module).get(nn_modules.CALL_OVERRIDE)
            if isinstance(entry, CallEntry) and entry.model() is model:
                del vars(module)[nn_modules.CALL_OVERRIDE]
        for name in self.methods if model is not None else ():
            if isinstance(vars(model).get(name), MethodEntry):
                del vars(model)[name]


def _can_be_watched(parameter: Tensor) -> bool:
    is_plain = type(parameter) is nn.Parameter and not parameter.is_meta
    return is_plain and parameter.requires_grad


@_torch.never_compiled
def _warn_of_a_pass(reference: weakref.ref[Entries], name: str, _: Tensor) -> None:
    if entries := reference():
        entries.stop_watching()
        warnings.warn(
            f"memfit: a backward pass has reached the parameters of an optimized {name}, but no "
            "call of it was seen, so no plan applies. Call the model itself, or optimize the "
            "function that uses its layers.",
            stacklevel=2,
        )
