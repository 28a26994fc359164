"""A tensor that says it is on the device, and has its bytes on the host.

Any use of it is right, planned or not, because each op comes to `__torch_dispatch__`:

    a view     another such tensor, on the same bytes
    a read     runs on a copy that is fetched for that op
    a write    runs on a copy too, which is then written back

Autograd saves the tensor itself there, and so holds no memory of the device. Inside an optimized
call the usual layers fetch a step earlier, in `__torch_function__`. Autograd then saves the copy,
and the plan knows when backward will need it.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memfit import _torch
from memfit._torch import subclasses
from memfit.device import HOST, backend_of
from memfit.device.host_weights import (
    FETCH_ROWS,
    FETCH_WEIGHT,
    LEAST_WEIGHT_BYTES,
    HostWeight,
    WeightPart,
)
from memfit.device.link import link_of
from memfit.device.pinned import ALIGNMENT, HostMemoryError
from memfit.errors import MemfitError
from memfit.layout import Layout, dense, flat
from memfit.ops import WRITES, OpInfo, op_info
from memfit.runtime.forward import current_hooks
from memfit.tape.replay import returned_tensors
from memfit.utils.units import format_bytes

_LAYERS = frozenset(
    {F.linear, F.bilinear, F.multi_head_attention_forward, F.layer_norm, F.rms_norm}
    | {F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
    | {torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum, torch.mul}
    | {Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.mul, Tensor.__matmul__, Tensor.__rmatmul__}
)
"""These only read their arguments, and return no view of one."""
_OWN = "_host_weight", "_has_experts"


class OffloadedTensor(Tensor):
    plain_class: ClassVar[type[Tensor]] = Tensor
    """What it would be on the device."""
    _host_weight: HostWeight
    _has_experts: bool
    """Whether a small part of the weight is worth a fetch of its own."""

    def _place(self) -> tuple[Layout, int]:
        with subclasses.without_subclass_functions():
            return Layout.of(self), int(self.storage_offset())

    def _span(self) -> tuple[int, int]:
        """The bytes that a read fetches."""
        total = self._host_weight.copy.storage.nbytes()
        if self._has_experts:
            layout, offset = self._place()
            start = offset * layout.dtype.itemsize
            if 0 < 2 * layout.span <= total:
                return start // ALIGNMENT * ALIGNMENT, start + layout.span
        return 0, total

    @property
    def offloaded_part(self) -> WeightPart:
        """The rest of memfit tells an offloaded tensor by this attribute."""
        return self._host_weight.part(*self._span())

    def _on_host(self) -> Tensor:
        layout, offset = self._place()
        with _torch.without_dispatch_modes(), _torch.without_torch_function():
            return layout._replace(device=HOST).view(self._host_weight.copy.storage, offset)

    def _viewing(self, data: Tensor, start: int) -> Tensor:
        """Itself, in a copy of the bytes from `start` on. Views leave no step on the tape."""
        layout, offset = self._place()
        itemsize = layout.dtype.itemsize
        if len(data) % itemsize:
            data = data[: len(data) // itemsize * itemsize]
        typed = data.view(layout.dtype)
        tensor = typed.as_strided(layout.size, layout.stride, offset - start // itemsize)
        tensor = tensor.conj() if layout.conjugate else tensor
        return _torch.negated_view(tensor) if layout.negative else tensor

    def _fetched(self) -> Tensor:
        """To be read, and never written."""
        part, hooks = self.offloaded_part, current_hooks()
        if hooks is None or not hooks.listening:
            return self._viewing(part.fetch(), self._span()[0])
        reused = hooks.fetched_in_function
        if reused is None or (data := reused.get(part.name)) is None:
            data = FETCH_WEIGHT(part.name, part.version, device=part.copy.link.device)
        if reused is not None:
            reused.clear()
            reused[part.name] = data
        return self._viewing(data, self._span()[0])

    def _view_like(self, on_host: Tensor) -> Tensor:
        layout = Layout.of(on_host)._replace(device=self._host_weight.copy.link.device)
        # A view is an inference tensor only if its base is.
        with subclasses.without_subclass_functions(), torch.inference_mode(self.is_inference()):
            view = subclasses.wrapper(OffloadedTensor, layout, int(on_host.storage_offset()))
        view._host_weight, view._has_experts = self._host_weight, self._has_experts
        return view

    @classmethod
    @_torch.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _fetches_above_autograd(func):
            args, kwargs = _fetch_among(args, kwargs or {}, only_frozen=True)
        with subclasses.without_subclass_functions():
            return func(*args, **(kwargs or {}))

    @classmethod
    @_torch.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        info, kwargs = op_info(func), kwargs or {}
        # In inference mode such an op comes whole, and its schema may call a copy a view.
        if _torch.is_composite(func) and info.is_aten:
            return func.decompose(*args, **kwargs)
        if info.is_view and isinstance(first := args[0], OffloadedTensor):
            return _view(info, first, args[1:], kwargs)
        if any(isinstance(each, OffloadedTensor) for each in _written(info, args, kwargs)):
            return _write(info, args, kwargs)
        if info.name == "embedding" and _takes_few_rows(*args[:2]):
            table, part = args[0], args[0].offloaded_part
            return FETCH_ROWS(part.name, part.version, args[1], table.dtype, table.size(1))
        if info.name == "_to_copy" and _goes_to_the_host_as_it_is(args[0], kwargs):
            return func(args[0]._on_host(), **kwargs | {"non_blocking": False})
        args, kwargs = _fetch_among(args, kwargs, only_frozen=False)
        return func(*args, **kwargs)

    # What goes past the dispatcher

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, new: Tensor) -> None:
        if isinstance(new, OffloadedTensor):
            replacement = new
        elif new.device == self.device and is_worth_offloading(new):
            replacement = offloaded(new, new.device, replacing=self._host_weight)
        else:
            self._become_plain(new.detach())
            return
        with subclasses.without_subclass_functions():
            Tensor.data.__set__(self, replacement)  # type: ignore[attr-defined]
        self._host_weight, self._has_experts = replacement._host_weight, replacement._has_experts

    @property
    def requires_grad(self) -> bool:
        with subclasses.without_subclass_functions():
            return Tensor.requires_grad.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @requires_grad.setter
    def requires_grad(self, is_trained: bool) -> None:
        self.requires_grad_(is_trained)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """A parameter that is trained moves to the device for good."""
        if requires_grad and isinstance(self, nn.Parameter):
            self._become_plain(self._own_copy())
        with subclasses.without_subclass_functions():
            return Tensor.requires_grad_(self, requires_grad)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.plain_class in (Tensor, nn.Parameter):
            return Tensor.to(self, *args, **kwargs)
        # A quantized parameter's own method makes a new one from its data.
        device, dtype, _ = subclasses.target_of(*args, **kwargs)
        here = self.device
        is_here = device is None or (
            device.type == here.type and device.index in (None, here.index)
        )
        if is_here and dtype in (None, self.dtype):
            return self
        return self._plain(self._own_copy()).to(*args, **kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        """The host's. Savers tell shared weights by it."""
        self._host_weight.evict()  # somebody may write through it
        return self._host_weight.copy.storage

    def data_ptr(self) -> int:
        layout, offset = self._place()
        return self.untyped_storage().data_ptr() + offset * layout.dtype.itemsize

    def tolist(self) -> Any:
        return self._on_host().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Offloaded from {self.device}: {self._on_host()!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It loads as it would from the device, so no file depends on memfit."""
        if self.plain_class is Tensor:
            return subclasses.reduced_by_way_of(self._on_host(), self.device)
        # A parameter's recipe names its data, and may have that among its attributes too.
        shell = self._plain(torch.empty(0, dtype=self.dtype, device=HOST))
        rebuild, arguments = shell.__reduce_ex__(protocol)[:2]
        data = self.data
        for state in arguments:
            if isinstance(state, dict) and "data" in state:
                state["data"] = data
        return rebuild, (data, *arguments[1:])

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self._host_weight) not in memo:
            whole = flat(self._host_weight.copy.storage, torch.uint8)
            memo[id(self._host_weight)] = offloaded(whole, self.device)._host_weight
        memo[id(self)] = twin = subclasses.wrapper(type(self), *self._place())
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def _own_copy(self) -> Tensor:
        with _torch.without_dispatch_modes(), torch.inference_mode(False):
            whole = flat(self._host_weight.copy.fetch(), torch.uint8)
            layout, offset = self._place()
            return layout.view(whole.untyped_storage(), offset)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OWN}

    def _plain(self, data: Tensor) -> Tensor:
        plain = subclasses.as_subclass(self.plain_class, data, requires_grad=False)
        plain.__dict__.update(self._attributes())
        return plain

    def _become_plain(self, data: Tensor) -> None:
        subclasses.swap(self, self._plain(data))


@functools.cache
def offloaded_class(plain: type[Tensor]) -> type[OffloadedTensor]:
    """Libraries know their parameters by class and by its name, so both stay."""
    if plain is Tensor:
        return OffloadedTensor
    return type(plain.__name__, (OffloadedTensor, plain), {"plain_class": plain})


def is_worth_offloading(tensor: Tensor) -> bool:
    return _torch.is_ordinary(tensor) and tensor.nbytes >= LEAST_WEIGHT_BYTES


def offloaded(
    data: Tensor,
    device: torch.device,
    kind: type[Tensor] = Tensor,
    coming: int = 0,
    replacing: HostWeight | None = None,
) -> OffloadedTensor:
    """A copy of an ordinary tensor from anywhere, laid out as `data.to(device)` would be."""
    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        layout = dense(Layout.of(data))._replace(device=device, conjugate=False, negative=False)
        if (block := link_of(device).take(layout.nbytes, coming, lasts=True)) is None:
            raise HostMemoryError(
                f"The host has no room for another weight of {format_bytes(layout.nbytes)}. "
                "Free some of its memory, or quantize the model."
            )
        backend_of(device).synchronize(device)  # a copy may still read what the block held before
        layout._replace(device=HOST).view(block.storage).copy_(data.detach())
        with torch.inference_mode(False):
            tensor = subclasses.wrapper(offloaded_class(kind), layout, 0)
    tensor._host_weight, tensor._has_experts = HostWeight(block, replacing), len(layout.size) == 3
    return tensor


def _fetches_above_autograd(func: Any) -> bool:
    if func not in _LAYERS:
        info = op_info(func) if subclasses.is_op(func) else None
        if info is None or info.is_aten or not info.can_rerun:
            return False
    hooks = current_hooks()
    # Where the copy could not be dropped again, autograd had better hold the tensor itself.
    return bool(hooks and hooks.may_replay and hooks.listening and hooks.listening.owns_hooks())


def _fetch_among(args: Any, kwargs: dict[str, Any], only_frozen: bool) -> tuple[Any, Any]:
    def fetched(arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(fetched, arg))
        if isinstance(arg, OffloadedTensor) and not (only_frozen and arg.requires_grad):
            return arg._fetched()
        return arg

    return fetched(args), {name: fetched(arg) for name, arg in kwargs.items()}


def _view(info: OpInfo, base: OffloadedTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    if info.name == "detach_":
        return base
    if info.reshapes_in_place:
        raise MemfitError(
            f"An offloaded weight can't change its shape in place, as {info.name} would. Assign "
            "the new tensor to its .data instead."
        )
    with _torch.without_dispatch_modes():
        views = info.func(base._on_host(), *args, **kwargs)
    return _torch.map_tensors(base._view_like, views)


def _written(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    places: Any = (*enumerate(args), *kwargs.items()) if info.roles else ()
    return returned_tensors([arg for place, arg in places if info.roles.get(place) in WRITES])


def _write(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
    """The device's own kernel does it, so the bits are those that it would give."""
    written = [each for each in _written(info, args, kwargs) if isinstance(each, OffloadedTensor)]
    with _torch.without_dispatch_modes():
        copies = {t._host_weight: flat(t._host_weight.copy.fetch(), torch.uint8) for t in written}
    originals: dict[int, tuple[Tensor, OffloadedTensor]] = {}

    def on_device(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, OffloadedTensor):
            return tensor
        if tensor._host_weight not in copies:
            return tensor._fetched()
        view = tensor._viewing(copies[tensor._host_weight], 0)
        originals[id(view)] = view, tensor
        return view

    own_args, own_kwargs = _torch.map_tensors(on_device, (args, kwargs))
    result = info.func(*own_args, **own_kwargs)
    if any(Layout.of(view) != tensor._place()[0] for view, tensor in originals.values()):
        raise MemfitError(f"An offloaded weight can't be resized, as {info.name} would do.")
    with _torch.without_dispatch_modes():
        for weight, data in copies.items():
            flat(weight.open_for_writing(), torch.uint8).copy_(data)
    return _torch.map_tensors(lambda each: originals.get(id(each), (each, each))[1], result)


def _takes_few_rows(table: Tensor, indices: Tensor) -> bool:
    if not (isinstance(table, OffloadedTensor) and _torch.is_ordinary(indices)):
        return False
    is_all = table.is_contiguous() and table.nbytes == len(table._host_weight.copy.storage)
    is_usual = table.dim() == 2 and indices.device == table.device and not table.is_complex()
    return is_all and is_usual and 2 * indices.numel() <= len(table)


def _goes_to_the_host_as_it_is(tensor: Tensor, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("device") == HOST and kwargs.get("dtype") in (None, tensor.dtype)
