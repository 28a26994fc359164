"""A call's arguments, taken apart into tensors and the form that they stand in."""

from __future__ import annotations

import itertools
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from memfit import _torch
from memfit.python_state.fingerprint import fingerprint, is_plain

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Form(NamedTuple):
    """A nested value without its tensors."""

    kind: Literal["tensor", "met", "value", "node", "size", "user dict"]
    detail: Any
    """The number of a tensor or of a holder that was met before, a constant, or a node's type."""
    children: tuple[Form, ...] = ()


class Parts:
    """Collects the distinct tensors and holders of the values that it is asked the form of.

    A *holder* is a list, a dict or another object: what may change while it stays the same object.
    """

    def __init__(self, holders: Iterable[object] = ()) -> None:
        self.tensors: list[Any] = []
        self.holders = list(holders)
        self.names: dict[int, str] = {}
        """By the address of a tensor or a holder."""
        self._numbers = {id(holder): number for number, holder in enumerate(self.holders)}

    def form_of(self, thing: Any, name: str) -> Form:
        if isinstance(thing, (Tensor, *SYMBOLIC)):
            return Form("tensor", self._number(thing, name, self.tensors))
        if is_plain(thing):
            return self._constant(thing, name)
        if id(thing) in self._numbers:
            return Form("met", self._numbers[id(thing)])
        if not isinstance(thing, tuple):
            self._number(thing, name, self.holders)
        return self.contents_of(thing, name)

    def contents_of(self, thing: Any, name: str) -> Form:
        if isinstance(thing, torch.Size):
            return Form("size", None, tuple(self.form_of(each, name) for each in thing))
        if _is_user_dict(thing):
            return Form("user dict", type(thing), (self.contents_of(thing.data, name),))
        children, node = _one_level(thing)
        if node.is_leaf():
            return self._constant(thing, name)
        keys = thing if isinstance(thing, Mapping) else range(len(children))
        names = (f"{name}[{key!r}]" for key in keys)
        pairs = zip(children, names, strict=True)
        return Form("node", node, tuple(self.form_of(*pair) for pair in pairs))

    def _constant(self, thing: object, name: str) -> Form:
        if not isinstance(thing, Hashable):
            raise _refusal(name, f"of type {type(thing).__name__}")
        return Form("value", (type(thing), fingerprint(thing), thing))

    def _number(self, thing: object, name: str, among: list[Any]) -> int:
        if id(thing) not in self._numbers:
            self._numbers[id(thing)], self.names[id(thing)] = len(among), name
            among.append(thing)
        return self._numbers[id(thing)]


def built(form: Form, tensors: Sequence[Any], holders: list[Any]) -> Any:
    """The inverse of `Parts.form_of`. It adds to `holders` in the same order."""
    if form.kind in ("tensor", "met"):
        return (tensors if form.kind == "tensor" else holders)[form.detail]
    number = len(holders)
    if is_holder := _is_holder(form):
        holders.append(None)
    thing = built_contents(form, tensors, holders)
    if is_holder:
        holders[number] = thing
    return thing


def built_contents(form: Form, tensors: Sequence[Any], holders: list[Any]) -> Any:
    if form.kind == "value":
        return form.detail[-1]
    if form.kind == "user dict":
        return form.detail(built_contents(form.children[0], tensors, holders))
    children = [built(child, tensors, holders) for child in form.children]
    return torch.Size(children) if form.kind == "size" else _torch.unflatten(children, form.detail)


def _is_holder(form: Form) -> bool:
    if form.kind == "value":
        return not (is_plain(form.detail[-1]) or isinstance(form.detail[-1], tuple))
    if form.kind == "node":  # the type of a named tuple's node is a function
        return isinstance(form.detail.type, type) and not issubclass(form.detail.type, tuple)
    return form.kind == "user dict"


def can_be_refilled(holder: object) -> bool:
    return type(holder) in (list, deque, dict, OrderedDict, defaultdict) or _is_user_dict(holder)


def _is_user_dict(thing: object) -> bool:
    """Such as Hugging Face's `BatchEncoding`: one that can be made again from its items."""
    return isinstance(thing, UserDict) and all(n == "data" or n[0] == "_" for n in vars(thing))


def _one_level(thing: object) -> tuple[list[Any], Any]:
    return _torch.flatten(thing, is_leaf=lambda inner: inner is not thing)


def _refusal(name: str, what: str) -> TypeError:
    return TypeError(
        "optimize_inference takes dense tensors and plain values, also in lists, tuples and "
        f"dicts, and {name} is {what}. Pass what the model needs of it in such a form."
    )


class Arguments:
    """Those of one call, with the model's `state`: the attributes that its forward pass sets."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], state: dict[Any, Any] | None = None
    ) -> None:
        self.state = state or {}
        parts = self.parts = Parts()
        self.tensors: list[Tensor] = parts.tensors
        self.forms = (
            tuple([parts.form_of(arg, f"args[{i}]") for i, arg in enumerate(args)]),
            tuple([(k, parts.form_of(kwargs[k], f"kwargs[{k!r}]")) for k in sorted(kwargs)]),
            tuple([(at, parts.form_of(v, str(at))) for at, v in self.state.items()]),
        )
        for tensor in itertools.filterfalse(_torch.is_ordinary, self.tensors):
            raise _refusal(parts.names[id(tensor)], f"a {type(tensor).__name__} that is not dense")
        kinds = tuple([(t.dim(), t.dtype, t.device) for t in self.tensors])
        self.family: Any = self.forms, kinds
        """Calls of one family differ in their sizes and strides alone."""
        self.sizes = tuple([(tensor.shape, tensor.stride()) for tensor in self.tensors])


class Rebuilt:
    """Arguments of the same form with other tensors in them, for tracing."""

    def __init__(self, forms: Any, tensors: Sequence[Tensor]) -> None:
        self.holders: list[Any] = []
        self.args = [built(form, tensors, self.holders) for form in forms[0]]
        self.kwargs = {name: built(form, tensors, self.holders) for name, form in forms[1]}
        self.state = {at: built(form, tensors, self.holders) for at, form in forms[2]}
