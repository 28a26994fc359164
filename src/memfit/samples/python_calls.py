"""Sees what a dispatch mode can't: Python's values that go into torch's functions or come out."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from memfit import _torch
from memfit.ownership.calls import tensors_in
from memfit.samples import constants

_VALUES = "item tolist numpy __array__ __float__ __int__ __index__ __format__ __dlpack__"
READS: dict[Any, str] = (
    {getattr(Tensor, name): "values" for name in _VALUES.split()}
    | dict.fromkeys([Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero], "truth")
    | dict.fromkeys([Tensor.__len__, Tensor.numel, Tensor.size, torch.numel], "sizes")
    | {Tensor.shape.__get__: "sizes"}  # type: ignore[attr-defined]
)
"""What each function gives to Python."""
_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor


class Listener(Protocol):
    def read(self, tensor: Tensor, what: str, caller: FrameType) -> None:
        """Python reads its "values", its "truth" or its "sizes"."""

    def note_mean(self, rows: Tensor, mean: Tensor) -> None:
        """A function has taken the mean of a loss over these rows."""

    def note_roots(self, roots: list[Tensor]) -> None:
        """A backward pass is about to start from these."""

    def watch_hook(self, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        """Gives what to register in the hook's place."""


class PythonCalls(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._arguments: Any = ()
        self.caller: FrameType | None = None
        """Of the function that is running."""
        self.converted: list[object] = []
        """Statistics that it has turned into numbers, as `torch.full` does with a tensor."""

    def given(self) -> list[Any]:
        """The numbers and arrays among that function's arguments."""
        return list(constants.values_in(self._arguments))

    @_torch.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        caller = sys._getframe(1)
        while caller.f_back and _is_torchs_wrapper(caller):
            caller = caller.f_back
        if args and (what := READS.get(func)):
            # memfit's own checks, such as those of reversible layers, change no value.
            if not _module_of(caller).startswith("memfit."):
                self._listener.read(args[0], what, caller)
        elif func is Tensor.register_hook:
            hook = args[1] if len(args) > 1 else kwargs["hook"]
            return func(args[0], self._listener.watch_hook(args[0], hook))
        elif func in _CONSTRUCTORS:  # they read the tensors in a list as numbers
            listed = [each for each in args if isinstance(each, list | tuple)]
            for each in _torch.flatten(listed)[0]:
                if isinstance(each, Tensor):
                    self._listener.read(each, "values", caller)
        elif func in (Tensor.backward, torch.autograd.backward):
            self._listener.note_roots(tensors_in(args[0]))
        self._arguments, self.caller = (args, kwargs), caller
        try:
            output = func(*args, **kwargs)
        finally:
            self._arguments, self.caller, self.converted = (), None, []
        if _divides_by_rows(func, args, kwargs):
            self._listener.note_mean(args[0], output)
        return output


def _divides_by_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """These means reach a dispatch mode as a sum and a division by some number."""
    if func is F.kl_div:
        return kwargs.get("reduction") == "batchmean"
    has_soft_targets = func is F.cross_entropy and args[1].is_floating_point()
    return has_soft_targets and kwargs.get("reduction") == "mean"


def _is_torchs_wrapper(frame: FrameType) -> bool:
    return _module_of(frame).startswith("torch.") and frame.f_code.co_name != "forward"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
