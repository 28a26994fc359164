"""Which methods and submodules of a model may run it, beside its `forward`.

    vae.decode(z)          a public method of the model's own class that uses a submodule
    model.encoder(x)       a submodule that has submodules itself

The methods are told by the names that their code mentions. A wrong guess changes no result: one
that is left out still has its submodules covered, one by one.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

LARGE = 8
"""A submodule counts if it has one part in so many of the parameters, or is one of so many."""
_NO_SINGLE_CALL = frozenset(
    "backward manual_backward zero_grad generate no_grad inference_mode decorate_context".split()  # noqa: SIM905
)
"""Such a method trains by itself, or generates. `decorate_context` is `@torch.no_grad()`."""
_LOADS = "LOAD_ATTR", "LOAD_METHOD"


def methods_of(model: nn.Module) -> list[str]:
    """Those of its class and its bases, up to the one that has `forward`. Mixins come later."""
    paths, found = {name for name, _ in model.named_modules(remove_duplicate=False)}, []
    for kind in type(model).__mro__:
        if kind.__module__.startswith("torch."):
            break
        for name, item in vars(kind).items():
            is_own = isinstance(item, FunctionType) and not hasattr(nn.Module, name)
            if is_own and not (name.startswith("_") or inspect.isgeneratorfunction(item)):
                codes = _codes_reached(type(model), name)
                mentioned = {each for code in codes for each in (code.co_name, *code.co_names)}
                uses_a_part = any(path in paths for code in codes for path in _attributes_in(code))
                if uses_a_part and not mentioned & _NO_SINGLE_CALL:
                    found.append(name)
        if "forward" in vars(kind):
            break
    return [name for name in found if name not in vars(model) and _takes_arguments(model, name)]


def _attributes_in(code: CodeType) -> Iterator[str]:
    """Each whole chain, such as "model.generate", which is a method and not a submodule."""
    loads = itertools.groupby(dis.get_instructions(code), lambda each: each.opname in _LOADS)
    return (".".join(each.argval for each in chain) for is_load, chain in loads if is_load)


def _takes_arguments(model: nn.Module, name: str) -> bool:
    method = inspect.getattr_static(type(model), name)
    return isinstance(method, FunctionType) and (
        method.__code__.co_argcount + method.__code__.co_kwonlyargcount > 1
        or bool(method.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))
    )


def _codes_reached(kind: type, method: str) -> list[CodeType]:
    """A method's code, and that of the other methods which it mentions."""
    codes, names, pending = [], {method}, [method]
    while pending:
        for code in _codes_of(inspect.getattr_static(kind, pending.pop(), None), set()):
            codes.append(code)
            pending += [name for name in set(code.co_names) - names if not hasattr(nn.Module, name)]
            names.update(code.co_names)
    return codes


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
