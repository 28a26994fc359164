"""Exporting a model, for a family of input sizes."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.errors import MemfitError
from memfit.inference.fused import FusedCall, fuse
from memfit.tape.layout import Layout

Rebuild = Callable[[Sequence[Tensor]], tuple[tuple[Any, ...], dict[str, Any]]]
"""Gives a call's arguments, with these tensors in them."""

_exporting = threading.Lock()
_OWN_FOLDERS = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])


class ExportError(MemfitError):
    pass


class _Flat(nn.Module):
    """Takes and returns a list, so that export needs to know nothing of the arguments' form."""

    def __init__(self, model: nn.Module, rebuild: Rebuild, forms: list[Any]) -> None:
        super().__init__()
        self.model = model
        self._rebuild, self._note_form = rebuild, forms.append

    def forward(self, tensors: list[Tensor]) -> list[Any]:
        args, kwargs = self._rebuild(tensors)
        leaves, form = _torch.flatten(self.model(*args, **kwargs))
        self._note_form(form)
        return leaves


class Capture:
    def __init__(
        self,
        model: nn.Module,
        rebuild: Rebuild,
        tensors: Sequence[Tensor],
        varying: Sequence[Collection[int]],
    ) -> None:
        """`varying` lists for each tensor the dimensions that should take other sizes too."""
        _torch.prepare_fake_mode()
        self.fused: list[FusedCall] = []
        forms: list[Any] = []
        self._flat = _Flat(_stand_in(model, self.fused), rebuild, forms)
        dynamic = [dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in varying]
        try:
            exported = _export(self._flat, tensors, dynamic)
        except ExportError:
            if not any(dynamic):
                raise
            exported = _export(self._flat, tensors, [{} for _ in tensors])
        self.graph_module, self.output_form = exported.graph_module, forms[-1]
        self.weights = [
            _getter(model, spec.target or "", exported.constants)
            for spec in exported.graph_signature.input_specs
            if spec.kind is not torch.export.graph_signature.InputKind.USER_INPUT
        ]
        """Looked up for each call, so that a weight that has been replaced is seen."""

    def run_on_fakes(self, layouts: Sequence[Layout | None], mode: Any) -> None:
        with torch.no_grad(), _torch.fake_mode():
            fakes = [
                torch.empty_strided(*x[:2], dtype=x.dtype, device=x.device) for x in layouts if x
            ]
            with mode:
                self._flat(fakes)


def _stand_in(model: nn.Module, fused: list[FusedCall]) -> nn.Module:
    """A copy that shares all tensors. Export swaps weights out, and others may be using them."""
    owned = (each for m in model.modules() for each in (*vars(m).values(), *m.buffers(False)))
    shared = {id(t): t for t in (*model.parameters(), *owned) if isinstance(t, Tensor)}
    try:
        twin = copy.deepcopy(model, shared)
    except Exception:  # it holds a lock, a file or the like
        twin = _shallow_copy(model)
    fuse(twin, model, fused)
    return twin


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    for name, child in module.named_children():
        twin.add_module(name, _shallow_copy(child))
    return twin


def _getter(model: nn.Module, target: str, constants: dict[str, Any]) -> Callable[[], Any]:
    path, _, name = target.removeprefix("model.").rpartition(".")
    with contextlib.suppress(AttributeError):
        owner = model.get_submodule(path)
        if target.startswith("model.") and isinstance(getattr(owner, name), Tensor):
            return functools.partial(getattr, owner, name)
    return functools.partial(constants.__getitem__, target)


def _export(flat: _Flat, tensors: Sequence[Tensor], dynamic: list[Any]) -> Any:
    # An input that is a view would bring the sizes of its base into the graph.
    examples = [_torch.detached(tensor) for tensor in tensors]
    try:
        # On failure export prints the graph so far, which buries the message.
        with _exporting, contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            return torch.export.export(flat, (examples,), dynamic_shapes=(dynamic,), strict=False)
    except Exception as error:
        raise ExportError(_explanation(type(flat.model).__name__, error)) from error


def _explanation(model: str, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if f.line and not f.filename.startswith(_OWN_FOLDERS)]
    theirs = [f for f in theirs if not f.filename.endswith("contextlib.py")]
    cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
    way_out = "Check that the model runs on these arguments, and that it returns only tensors"
    if "DataDependent" in type(error).__name__:
        cause = f"Python's control flow depends on a tensor's data ({cause:.120})"
        way_out = "Use torch.where or torch.cond there"
    where = f"{theirs[-1].filename}, line {theirs[-1].lineno} ({theirs[-1].line})" if theirs else ""
    return (
        f"torch.export can't trace {model}{' at ' * bool(where)}{where}: {cause}. {way_out}, or "
        "optimize the submodules that can be traced one by one."
    )
