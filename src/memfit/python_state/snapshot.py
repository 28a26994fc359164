"""A shallow copy of each container that a forward pass can reach, to find what changes in them.

It starts with all that the model holds. Globals, class attributes and closures join it as the code
that can see them is about to run, since following every function would reach the whole program:

    snapshot = Snapshot(model)
    snapshot.enter(code, its_globals)    # for each function that starts
    model.block.cache.append(x)
    snapshot.changes()                   # the contents of model.block.cache
    snapshot.restore()
"""

from __future__ import annotations

import contextvars
import functools
import os
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from memfit import _torch
from memfit._torch import nn_modules
from memfit.python_state.attributes import (
    ABSENT,
    Attribute,
    Item,
    Path,
    Root,
    entries_of,
    root_of,
    spelled,
)
from memfit.python_state.containers import GENERATORS, OPAQUE, contents, is_same, refill, slots_of
from memfit.python_state.fingerprint import is_plain
from memfit.python_state.origins import (
    Origin,
    attribute_names,
    global_names,
    origin_of_file,
    origin_of_module,
)

DEPTH = 8
"""How far below a module to look. A model may refer to a whole trainer with its data."""
_SCALARS = frozenset([types.NoneType, bool, int, float, str])
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
"""What stands for other things, with the fields that hold those."""
_CACHED = type(functools.cache(len))
_ADDED_TO_CLASSES = "__slotnames__", "__annotations__"
"""By Python itself, when an instance is copied or the class is inspected."""

Role = Literal["attributes", "variables", "buffers", "structure", "hooks", "contents"]


class Change(NamedTuple):
    path: Path
    role: Role
    attribute: Attribute | None
    """The one that was set, or whose contents changed."""
    value: Any
    record: Record


@dataclass(eq=False)
class Record:
    container: Any
    before: Any
    """For "variables", which are the globals of a Python module, only the ones in use."""
    role: Role
    path: Path
    within: Attribute | None = None
    owner: Any = None
    """What has these attributes."""

    def now(self) -> Any:
        if self.role == "variables":
            return {name: self.container.get(name, ABSENT) for name in self.before}
        if isinstance(self.owner, threading.local):  # another thread may be asking
            return dict(vars(self.owner))
        return contents(self.container)

    @property
    def has_names(self) -> bool:
        return self.role not in ("contents", "hooks")


class Place(NamedTuple):
    path: Path
    within: Attribute | None = None
    depth: int = 0


class Snapshot:
    def __init__(self, root: object, skipped: Iterable[Any] = ()) -> None:
        self.records: list[Record] = []
        self.tensors: dict[int, Tensor] = {}
        self.thread_locals: list[threading.local] = []
        self.caches: dict[int, Any] = {}
        """Functions under `functools.lru_cache`, by the address of their code."""
        self.names: set[str] = set()
        """The attributes that the entered code names."""
        self._seen = {id(each): each for each in skipped}
        self._keys: set[int] = set()
        """The addresses of the members of sets and the keys of dicts, which are not followed."""
        self._entered: set[types.CodeType] = set()
        self._functions: defaultdict[types.CodeType, list[Any]] = defaultdict(list)
        """Those whose code has not been entered."""
        self._namespaces: dict[int, Record] = {}
        self._python_modules: list[types.ModuleType] = []
        self._transient: dict[Path, Any] = {}
        """For each module, the names of its non-persistent buffers."""
        # Breadth first and the model before all else, so that a thing gets its plainest name.
        self._pending: deque[tuple[Any, Place]] = deque([(root, Place(()))])
        self._outside: deque[tuple[Any, Place]] = deque()
        if isinstance(root, nn.Module):  # and so that a submodule is named as one
            self._pending.clear()
            for name, module in root.named_modules():
                self._pending.append((module, Place(tuple(filter(None, name.split("."))))))
        self._walk()

    def add(self, label: str, thing: object) -> None:
        """One more place to start from."""
        self._from_root(label, thing, Origin.USER)
        self._walk()

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Take in what this code can see, before it runs."""
        self._entered.add(code)
        names = attribute_names(code) - self.names
        self.names |= names
        for module in self._python_modules:
            self._watch_python_module(module, names)
        # torch's layers count too, since a function that they call may have been patched.
        module_name = str(namespace.get("__name__"))
        is_layer = module_name.startswith("torch.nn.") and module_name != nn.Module.__module__
        is_lookup = code is os.getenv.__code__
        if origin_of_file(code.co_filename).is_model_code or is_layer or is_lookup:
            self._watch_variables(namespace, global_names(code))
        for function in self._functions.pop(code, ()):
            self._open(function)
        self._walk()

    def reaches(self, thing: object) -> bool:
        return id(thing) in self._seen or id(thing) in self._keys

    def changes(self) -> Iterator[Change]:
        for record in filter(_may_be_written, self.records):
            path, before, now = record.path, record.before, record.now()
            if not record.has_names:
                if not is_same(before, now):
                    yield Change(path, record.role, record.within, now, record)
                continue
            for name in before | now:
                value = now.get(name, ABSENT)
                if not is_same(before.get(name, ABSENT), value) and name not in _ADDED_TO_CLASSES:
                    attribute = self._attribute(path, name, record.role)
                    yield Change((*path, name), record.role, attribute, value, record)

    def accept(self, change: Change) -> None:
        """It is no change from now on, and `restore` leaves it."""
        if change.record.has_names:
            change.record.before[change.path[-1]] = change.value
        else:
            change.record.before = change.value

    def restore(self) -> None:
        for change in list(self.changes()):
            record, name = change.record, change.path[-1] if change.path else None
            if not record.has_names:
                refill(record.container, record.before)
            elif (value := record.before.get(name, ABSENT)) is ABSENT:
                del record.container[name]
            else:
                record.container[name] = value

    def watcher(self, outside: bool) -> Callable[[], bool]:
        """A function that says whether anything has changed since now, in the model or outside."""

        def records() -> Iterator[Record]:
            watched = filter(_may_be_written, self.records)
            return (each for each in watched if bool(root_of(each.path)) == outside)

        earlier = {record: record.now() for record in records()}

        def has_changed(record: Record) -> bool:
            then = earlier.get(record, record.before)
            if record.role == "variables":  # more of them may be in use by now
                then = record.before | then
            return not is_same(then, record.now())

        return lambda: any(map(has_changed, records()))

    def _depth_at(self, place: Place, step: str | Item) -> int | None:
        """That of what lies one step further, or None if the snapshot does not go there."""
        return place.depth + 1 if place.depth < DEPTH else None

    def _walk(self) -> None:
        while self._pending or self._outside:
            self._visit(*(self._pending or self._outside).popleft())

    def _step(self, place: Place, step: str | Item, value: object) -> None:
        if type(value) in _SCALARS or id(value) in self._seen:
            return
        if (depth := self._depth_at(place, step)) is not None:
            self._pending.append((value, Place((*place.path, step), place.within, depth)))

    def _from_root(self, label: str, thing: object, origin: Origin) -> None:
        self._outside.append((thing, Place((Root(label, thing, origin),))))

    def _visit(self, thing: Any, place: Place) -> None:
        if id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        # Not `isinstance`, which asks a proxy or a lazy module for its `__class__`.
        kind = type(thing)
        if issubclass(kind, Tensor):
            self.tensors[id(thing)] = thing
        elif issubclass(kind, type):
            self._visit_class(thing)
        elif issubclass(kind, types.ModuleType):
            self._python_modules.append(thing)
            self._watch_python_module(thing, self.names)
        elif kind is types.FunctionType:
            if thing.__code__ in self._entered or not _is_followed(thing.__code__):
                self._open(thing)
            else:
                self._functions[thing.__code__].append(thing)
        elif kind is _CACHED:
            self.caches[id(getattr(thing.__wrapped__, "__code__", None))] = thing
            self._step(place, "__wrapped__", thing.__wrapped__)
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            if not isinstance(thing.__self__, types.ModuleType):  # as in `add = features.append`
                self._step(place._replace(within=None), "__self__", thing.__self__)
        elif kind in _WRAPPERS:
            for name in _WRAPPERS[kind]:
                self._step(place._replace(within=None), name, getattr(thing, name))
        elif kind is RemovableHandle:  # with which a hook may remove itself
            self._from_root(spelled("model", place.path), thing.hooks_dict_ref(), Origin.USER)
        elif kind is weakref.ref:
            self._from_root(spelled("model", place.path), thing(), Origin.USER)
        elif kind is types.CellType:
            self._visit_entries(thing, entries_of(thing), "attributes", place)
        elif issubclass(kind, nn.Module):
            self._visit_module(thing, place.path)
        elif not is_plain(thing):
            self._visit_object(thing, place)

    def _visit_object(self, thing: Any, place: Place) -> None:
        kind = type(thing)
        self._outside.append((kind, place))
        if origin_of_module(kind.__module__) is Origin.TRACER:
            if callable(thing):  # what `optimize` puts around a `forward`
                self._step(place, "__wrapped__", getattr(thing, "__wrapped__", None))
            return
        if issubclass(kind, OPAQUE):
            self.records.append(Record(thing, contents(thing), "contents", place.path))
            return
        if issubclass(kind, contextvars.ContextVar):
            self.records.append(Record(thing, held := contents(thing), "contents", place.path))
            for value in held.values():
                self._from_root(spelled("model", place.path), value, Origin.USER)
            return
        if issubclass(kind, list | tuple | deque | dict | set):
            self._visit_items(thing, place)
        elif slots := slots_of(thing):
            self.records.append(Record(thing, slots, "contents", place.path))
            for name, value in slots.items():
                self._step(place._replace(within=None), name, value)
        if issubclass(kind, threading.local):
            self.thread_locals.append(thing)
        has_dict = kind.__dictoffset__ or issubclass(kind, threading.local)
        if has_dict and vars(thing) is not thing:  # an `EasyDict` may be its own `__dict__`
            self._visit_entries(thing, vars(thing), "attributes", place)

    def _visit_items(self, thing: Any, place: Place) -> None:
        items = contents(thing)
        self.records.append(Record(thing, items, "contents", place.path, place.within))
        if isinstance(thing, set | dict):
            self._keys.update(map(id, items))
        if not isinstance(thing, set):
            for key, value in items.items() if isinstance(thing, dict) else enumerate(items):
                self._step(place, Item(key), value)

    def _visit_class(self, kind: type) -> None:
        self._outside += [(base, Place(())) for base in kind.__bases__]
        origin = origin_of_module(kind.__module__)
        # Export patches `nn.Module` itself.
        if origin.is_model_code or (issubclass(kind, nn.Module) and kind is not nn.Module):
            place = Place((Root(kind.__qualname__, kind, origin),))
            self._visit_entries(kind, entries_of(kind), "attributes", place)

    def _visit_module(self, module: nn.Module, path: Path) -> None:
        # A `LeanModule` keeps its plans in its attributes.
        is_lean = type(module).__module__.startswith("memfit.inference.")
        if isinstance(module, torch.jit.ScriptModule) or is_lean:
            return
        self._outside.append((type(module), Place(())))
        attributes, *registries = _torch.registries_of(module)
        built_in = [attributes[name] for name in sorted(nn_modules.BUILT_IN & attributes.keys())]
        self._seen |= {id(each): each for each in built_in}
        self._transient[path] = registries[-1]
        self._visit_entries(module, attributes, "attributes", Place(path))
        for registry in registries[:-1]:
            role: Role = "buffers" if registry is _torch.buffers_of(module) else "structure"
            self._visit_entries(module, registry, role, Place(path))
        for hooks in built_in:
            if isinstance(hooks, dict) and not any(hooks is each for each in registries):
                self.records.append(Record(hooks, contents(hooks), "hooks", path, owner=module))
        for hooks in nn_modules.hooks_of(module):
            for hook in hooks.values():
                self._from_root(f"(a hook of {spelled('model', path)})", hook, Origin.USER)

    def _visit_entries(self, owner: Any, entries: Any, role: Role, place: Place) -> None:
        before = dict(entries)
        self.records.append(Record(entries, before, role, place.path, owner=owner))
        for name, value in before.items():
            if type(value) not in _SCALARS and id(value) not in self._seen:
                within = self._attribute(place.path, name, role)
                self._step(place._replace(within=within), name, value)

    def _open(self, function: types.FunctionType) -> None:
        """Take in its closure and its defaults."""
        code, name = function.__code__, function.__qualname__
        origin = origin_of_file(code.co_filename)
        if not origin.is_model_code:  # a decorator, such as `torch.no_grad()`
            self._outside.append((vars(function).get("__wrapped__"), Place(())))
            return
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._from_root(f"{variable} (in the closure of {name})", cell, origin)
        place = Place((Root(name, function, origin),))
        self._visit_entries(function, vars(function), "attributes", place)
        self._step(place, "__defaults__", function.__defaults__)
        self._step(place, "__kwdefaults__", function.__kwdefaults__)

    def _watch_python_module(self, module: types.ModuleType, names: Collection[str]) -> None:
        namespace = vars(module)
        if origin_of_module(namespace.get("__name__")) is not Origin.USER:
            names = namespace.keys() & names  # only the user's own are likely to gain variables
        self._watch_variables(namespace, names)

    def _watch_variables(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        if id(namespace) not in self._namespaces:
            label = namespace.get("__name__")
            path = (Root(str(label), namespace, origin_of_module(label)),)
            self._namespaces[id(namespace)] = Record(
                namespace, {}, "variables", path, None, namespace
            )
            self.records.append(self._namespaces[id(namespace)])
        record = self._namespaces[id(namespace)]
        is_model_code = _may_be_written(record)
        for name in sorted(set(names).difference(record.before)):
            value = namespace.get(name, ABSENT)
            if is_model_code:
                record.before[name] = value
                if value is not ABSENT:
                    place = Place((*record.path, name), Attribute(record.path, name))
                    self._outside.append((value, place))
            else:
                self._watch_platform_variable(record, name, value)

    def _watch_platform_variable(self, record: Record, name: str, value: Any) -> None:
        """Of the platform's state, only what a model may take its numbers from."""
        label, owner = spelled("", (*record.path, name)), None
        if type(value) in (types.BuiltinMethodType, types.MethodType):
            owner = getattr(value, "__self__", None)
        if isinstance(owner, GENERATORS):
            self._from_root(
                f"the random state of {record.container['__name__']}", owner, Origin.USER
            )
        elif value is os.environ or type(value) is types.ModuleType:
            self._from_root(label, value, Origin.PLATFORM)
        elif callable(value) and not name.startswith("_"):
            record.before[name] = value

    def _attribute(self, path: Path, name: str, role: Role) -> Attribute | None:
        if role == "buffers":
            is_transient = name in self._transient.get(path, ())
            return Attribute(path, name, "non-persistent buffer" if is_transient else "buffer")
        return None if role == "structure" else Attribute(path, name)


def tensors_in(thing: object) -> Collection[Tensor]:
    return Snapshot([thing]).tensors.values()


def _is_followed(code: types.CodeType) -> bool:
    return origin_of_file(code.co_filename).is_model_code


def _may_be_written(record: Record) -> bool:
    """What torch or Python change in themselves during a trace is not the model's doing."""
    root = root_of(record.path)
    return root is None or root.origin.is_model_code
