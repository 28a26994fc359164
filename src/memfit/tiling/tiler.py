"""The dispatch mode that decides where a value starts to be deferred. It wraps the recorder.

With `exact=False` a wide product starts one, as do a product over very many rows and a lookup that
repeats rows. And so does the first op inside `cross_entropy`, whose intermediate results no code of
the user's can see.

A call with no plan *discovers*: it defers all that is wide, in the smallest tiles, since it has to
keep any budget. The planner then says which kinds later calls defer, and in what tiles.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from memfit import _torch
from memfit._torch.subclasses import is_batched
from memfit.device.host_weights import is_fetched
from memfit.layout import Layout
from memfit.ops import WRITES, OpInfo, kinds, op_info
from memfit.tape import writes
from memfit.tape.call_stack import hides_its_work
from memfit.tape.replay import returned_tensors
from memfit.tape.tape import Tape
from memfit.tiling import operands
from memfit.tiling.dispatch import WIDER, defer
from memfit.tiling.expressions import Call, Leaf
from memfit.tiling.indexing import Lookup
from memfit.tiling.region import Region
from memfit.tiling.snapshots import copied, snapshot
from memfit.tiling.steps import LOOKUPS, steps_for
from memfit.tiling.sweep import tile_bytes
from memfit.tiling.tensor import Deferred, hook_consumers, unhooked
from memfit.tiling.values import DeferredStorage

LEAST_BYTES = 2**20
"""No smaller tensor is worth the Python that its tiles take."""
CHAIN_ROWS = 128
"""With so many rows for each column of its weight, a product that is not wide starts a chain."""
_LOSS_OPS = kinds.names("_log_softmax _to_copy")
_CROSS_ENTROPY = torch.nn.functional.cross_entropy.__code__
_POINTWISE_NODE = re.compile(r"(Mul|Div|Neg|Tanh|Sigmoid)Backward\d")
_PASSING_NODE = re.compile(r"(View|UnsafeView|ReshapeAlias|Clone|ToCopy|Add|Sub)Backward\d")


class Kind(NamedTuple):
    """Of an op that starts a deferred value. It stays the same at any batch size and length."""

    op: str
    depth: int
    width: int

    @property
    def region(self) -> str:
        if self.op == "batched":
            return f"batched products over {self.depth}"
        return f"{self.op} of width {self.width}"


@dataclass(frozen=True)
class Tiling:
    """What one call defers."""

    exact: bool
    scales: frozenset[tuple[Kind, float]] = frozenset()
    """For each kind, how many times the smallest size its tiles have."""
    discovers_from: int | None = None
    """From how many bytes on any other kind is deferred too."""

    @property
    def defers(self) -> bool:
        return bool(self.scales or self.discovers_from)


def kind_of_product(left: Layout, right: Layout) -> Kind:
    if len(left.size) == 3:  # attention's scores, whose width is the length
        return Kind("batched", left.size[-1], 0)
    return Kind("products", left.size[-1], right.size[-1])


def is_chain(left: Layout, right: Layout) -> bool:
    depth, width = left.size[-1], right.size[-1]
    return len(left.size) == 2 and left.size[0] >= CHAIN_ROWS * width and width >= depth


class Widths:
    """Tells the wide products of a call from the usual ones, as they come."""

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes, self._usual_bytes = least_bytes, 0

    def is_wide(self, left: Layout, right: Layout) -> bool:
        result = Layout.contiguous((*left.size[:-1], right.size[-1]), left.dtype, left.device)
        # A low-rank adapter's second product is wider than its operand, but not than the model.
        is_wide = result.nbytes >= WIDER * max(left.nbytes, self._usual_bytes)
        if not is_wide:
            self._usual_bytes = max(self._usual_bytes, result.nbytes)
        return (is_wide or is_chain(left, right)) and self.is_large(result)

    def is_large(self, layout: Layout) -> bool:
        return layout.nbytes >= max(self._least_bytes, 2 * tile_bytes(layout))


class Behind(Protocol):
    """Whoever gets the ops that the tiler leaves alone."""

    def pass_on(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any: ...

    def hearing(self, function: Callable[[], Any]) -> Any: ...

    def show_views(self) -> None: ...

    def owns_hooks(self) -> bool: ...


class Tiler(_torch.DispatchMode):
    def __init__(self, listening: Behind, tape: Tape, tiling: Tiling) -> None:
        super().__init__()
        self._listening, self._record = listening, listening.pass_on
        self._tape, self._tiling = tape, tiling
        self.first_step = 0
        """How many ops were on the tape when it first deferred a value."""
        self._scales, self._started = dict(tiling.scales), dict[Kind, float]()
        self._widths = Widths(tiling.discovers_from) if tiling.discovers_from else None
        self._regions: dict[tuple[str, torch.device], Region] = {}
        self._unhooked, self._first_node = unhooked.results, _torch.next_sequence_number()
        self._is_usual: dict[int, bool] = {}

    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._unhooked:
            hook_consumers()
        if not types and self._is_usual.get(id(func)):
            return self._record(func, types, args, kwargs or {})
        call, info = Call(func, args, kwargs or {}), op_info(func)
        is_product = info.name in kinds.MATRIX_PRODUCTS and not self._tiling.exact
        is_lookup = info.name in LOOKUPS and not self._tiling.exact
        is_write = any(role in WRITES for role in info.roles.values())
        self._is_usual[id(func)] = not (
            is_product or is_lookup or is_write or info.name in _LOSS_OPS
        )
        if Deferred in types:
            return NotImplemented  # its own handler runs, and its real ops come here again
        result = None
        if is_write:
            self._before_write(call, info)
        elif is_product and not types:
            result = self._start_product(call)
        elif is_lookup and not types:
            result = self._start_lookup(call)
        elif info.name in _LOSS_OPS and not types and _is_in_cross_entropy():
            result = self._start_loss(call)
        return self._record(func, types, args, call.kwargs) if result is None else result

    def _start_product(self, call: Call) -> Tensor | None:
        left, right = call.args[-2:]
        if not (_torch.is_ordinary(left) and _torch.is_ordinary(right)):
            return None
        if not 2 <= left.dim() == right.dim() or not left.is_floating_point():
            return None
        layouts = Layout.of(left), Layout.of(right)
        kind = kind_of_product(*layouts)
        is_new = self._widths and self._widths.is_wide(*layouts)
        return self._start(call, kind) if is_new or kind in self._scales else None

    def _start_lookup(self, call: Call) -> Tensor | None:
        if not all(map(_torch.is_ordinary, tensors := returned_tensors(call.args))):
            return None
        symbolic = call.mapped(lambda tensor: Leaf(Layout.of(tensor)), Tensor)
        steps = steps_for(symbolic, tensors[0].device) if tensors[0].is_floating_point() else []
        if not (steps and isinstance(steps[0], Lookup) and len(steps[0].size) > 1):
            return None
        result, kind = steps[0].layout, Kind("lookups", 0, steps[0].size[-1])
        is_new = self._widths and self._widths.is_large(result)
        is_wide = result.nbytes >= WIDER * tensors[0].nbytes
        return self._start(call, kind) if is_wide and (is_new or kind in self._scales) else None

    def _start_loss(self, call: Call) -> Tensor | None:
        logits, tape = call.args[0], self._tape
        if not (_torch.is_ordinary(logits) and logits.dim() == 2 and logits.is_floating_point()):
            return None
        kind = Kind("loss", 0, logits.size(1))
        if kind not in self._scales:
            if not (self._widths and self._widths.is_large(Layout.of(logits))):
                return None
            # If the caller writes to the logits, backward has to make them again.
            buffer = tape.find(logits.untyped_storage())
            largest = (
                max(each.nbytes for each in tape.values if not each.is_source) if buffer else 0
            )
            if not buffer or buffer.value.must_save or WIDER * logits.nbytes < largest:
                return None
        if (result := self._start(call, kind)) is not None and torch.is_grad_enabled():
            self._hook_pointwise_nodes(logits, result.view_of_storage.storage.region)
        return result

    def _start(self, call: Call, kind: Kind) -> Deferred | None:
        if not _torch.in_forward_mode() or _torch.in_backward() or _torch.is_transforming():
            return None
        if self._tape.is_sharded or hides_its_work() or not self._listening.owns_hooks():
            return None
        if any(map(is_batched, returned_tensors(call.args))):
            return None
        scale, device = self._scales.get(kind, 1), call.args[0].device
        region = Region(kind.region, scale, self._tiling.exact, device)
        region = self._regions.setdefault((kind.region, device), region)
        with _torch.without_torch_function():
            if (view := defer(call, region)) is None:
                return None
        if not self._started:
            self.first_step = len(self._tape.ops)
            self._listening.show_views()  # a node may have to be hooked before its result dies
        self._scales[kind] = self._started[kind] = scale
        return Deferred.of(view)

    def _hook_pointwise_nodes(self, logits: Tensor, region: Region) -> None:
        """Those that scale or cap the logits can write each gradient over the one before."""
        node: Any = logits.grad_fn
        while node is not None and _torch.sequence_number(node) >= self._first_node:
            name, successors = type(node).__name__, [n for n, _ in node.next_functions if n]
            if len(successors) != 1:
                return
            if _POINTWISE_NODE.fullmatch(name):
                region.hook(node, logits.numel(), accepts=False)
            elif not _PASSING_NODE.fullmatch(name):
                return
            node = successors[0]

    def _living(self) -> list[DeferredStorage]:
        regions = self._regions.values()
        return [s for region in regions for s in region.living or () if s.whole is None]

    def _before_write(self, call: Call, info: OpInfo) -> None:
        """A deferred value keeps what its operand held."""
        if not (self._regions and (living := self._living())):
            return
        places: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
        written = returned_tensors([arg for at, arg in places if info.roles.get(at) in WRITES])
        storages = {id(t.untyped_storage()) for t in written if _torch.is_ordinary(t)}

        def spared(tensor: Tensor) -> Tensor:
            return copied(tensor) if id(tensor.untyped_storage()) in storages else tensor

        self._listening.hearing(lambda: _replace(living, spared))

    def finish(self) -> Tiling | None:
        """While the mode is still on, after the model has returned. Says what was deferred.

        Later writes will go unseen, so each value that outlives the call gets operands of its own.
        """
        hook_consumers()
        living = self._living()
        _replace(living, _out_of_reach)
        started = Tiling(self._tiling.exact, frozenset(self._started.items()))
        return started if self._started else None

    def obstacles(self) -> dict[int, str]:
        return {size: op for each in self._regions.values() for size, op in each.obstacles.items()}

    def close(self) -> None:
        self._unhooked.clear()
        for region in self._regions.values():
            region.living = None


def _out_of_reach(tensor: Tensor) -> Tensor:
    if is_fetched(tensor.untyped_storage()):
        return tensor
    return snapshot(tensor) if writes.is_parameter_or_view(tensor) else copied(tensor)


def _is_in_cross_entropy() -> bool:
    """With no code of the user's in between, such as a dispatch mode."""
    frame: Any = sys._getframe(1).f_back  # none on an autograd thread
    while frame and frame.f_globals.get("__name__", "").startswith(("memfit.", "torch._ops")):
        frame = frame.f_back
    return bool(frame) and frame.f_code is _CROSS_ENTROPY


def _replace(storages: list[DeferredStorage], change: Callable[[Tensor], Tensor]) -> None:
    """Each tensor once, and in the same order in every call, since the copies go on the tape."""
    changed: dict[int, tuple[Tensor, Tensor]] = {}
    for storage in storages:
        operands.check(storage.tensors, storage.region.name)
        for leaf, tensor in storage.tensors.items():
            if id(tensor) not in changed:
                changed[id(tensor)] = tensor, change(tensor)
            storage.tensors[leaf] = changed[id(tensor)][1]
