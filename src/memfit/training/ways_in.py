"""Which methods and submodules of a model may run it, beside its `forward`.

    vae.decode(z)          a public method of the model's own class that uses a submodule
    model.encoder(x)       a submodule that has submodules itself

The methods are told by the names that their code mentions. A wrong guess changes no result: one
that is left out still has its submodules covered, one by one.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

LARGE = 8
"""A submodule counts if it has one part in so many of the parameters, or is one of so many."""
_NO_SINGLE_CALL = frozenset(
    ["backward", "manual_backward", "zero_grad", "no_grad", "inference_mode", "decorate_context"]
)
"""Such a method trains by itself, or generates. `decorate_context` is `@torch.no_grad()`."""


def methods_of(model: nn.Module) -> list[str]:
    """Those of its class and its bases, up to the one that has `forward`. Mixins come later."""
    children, found = {name for name, _ in model.named_children()}, []
    for kind in type(model).__mro__:
        if kind.__module__.startswith("torch."):
            break
        for name, item in vars(kind).items():
            is_own = isinstance(item, FunctionType) and not hasattr(nn.Module, name)
            if is_own and not (name.startswith("_") or inspect.isgeneratorfunction(item)):
                mentioned = _names_reached(type(model), name)
                if mentioned & children and not mentioned & _NO_SINGLE_CALL:
                    found.append(name)
        if "forward" in vars(kind):
            break
    return [name for name in found if name not in vars(model) and _takes_arguments(model, name)]


def _takes_arguments(model: nn.Module, name: str) -> bool:
    method = inspect.getattr_static(type(model), name)
    return isinstance(method, FunctionType) and (
        method.__code__.co_argcount + method.__code__.co_kwonlyargcount > 1
        or bool(method.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))
    )


def _names_reached(kind: type, method: str) -> set[str]:
    """Those in a method's code, and in that of the other methods which it mentions."""
    found, pending = set[str](), [method]
    while pending:
        for code in _codes_of(inspect.getattr_static(kind, pending.pop(), None), set()):
            new = {*code.co_names, code.co_name} - found
            found |= new
            pending += [name for name in new if not hasattr(nn.Module, name)]
    return found


def _codes_of(function: object, seen: set[int]) -> Iterator[CodeType]:
    """With those of its inner functions, and of what it decorates."""
    if not isinstance(function, FunctionType) or id(function) in seen:
        return
    seen.add(id(function))
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        yield code
    for inner in (
        inspect.getclosurevars(function).nonlocals.values() if function.__closure__ else ()
    ):
        yield from _codes_of(inner, seen)


def parts_of(model: nn.Module) -> list[nn.Module]:
    """A single layer is left out, since no plan could do anything for it."""
    sizes: dict[nn.Module, int] = {}
    total, found = _count_parameters(model, sizes), dict[nn.Module, None]()
    children = list(model.children())
    # Each of many blocks would get the whole budget, which would bound nothing.
    pending = [(child, len(children) <= LARGE) for child in children]
    while pending:
        module, is_one_of_few = pending.pop()
        if module in found or module is model or next(module.children(), None) is None:
            continue
        if is_one_of_few or LARGE * sizes[module] >= total > 0:
            found[module] = None
            pending += [(child, False) for child in module.children()]
    return [module for module in found if not isinstance(module, nn.ModuleList | nn.ModuleDict)]


def _count_parameters(module: nn.Module, sizes: dict[nn.Module, int]) -> int:
    """It notes the count of each submodule in `sizes`."""
    if module not in sizes:
        sizes[module] = 0  # a module may contain itself
        own = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
        inner = [_count_parameters(child, sizes) for child in module.children()]
        sizes[module] = sum(p.numel() for p in own) + sum(inner)
    return sizes[module]
