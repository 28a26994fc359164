"""The module that `optimize_inference` returns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import nn

from memfit import _torch
from memfit.errors import MemfitError, check_version
from memfit.inference.cases import Arguments, Case, Cases
from memfit.inference.planner import Options
from memfit.inference.routine import Routine
from memfit.inference.stretch import Stretch
from memfit.reports import Report, Row

PICKLE_VERSION = 1


class NotInferenceError(MemfitError, ValueError):
    pass


class LeanModule(nn.Module):
    """Pickles name this class, so it must stay where it is."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__()
        self.model, self.options, self.training = model, options, False
        self._cases = Cases(model, options)
        self.last_case: Case | None = None

    def train(self, mode: bool = True) -> Self:
        """The model is someone else's, and its mode is left alone."""
        self.training = mode
        return self

    def prepare(self, arguments: Arguments) -> Case:
        modules = list(self.model.named_modules())
        _check(self, modules, arguments)
        tensors = (t for _, module in modules for t in _torch.own_tensors(module) if t is not None)
        weights = tuple([(t.dtype, t.device, t.shape, t.is_contiguous()) for t in tensors])
        with torch.no_grad():
            case = self.last_case = self._cases.case_for(arguments, weights)
        return case

    @_torch.never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        case = self.prepare(arguments)
        if not case.fits:
            raise case.refusal()
        with torch.no_grad(), _torch.without_cached_casts():
            leaves = case.schedule.routine(case.inputs(arguments.tensors))
        return _torch.unflatten(leaves, case.capture.output_form)

    def __memfit_report__(self) -> Report:
        case = self.last_case
        if case is None:
            raise MemfitError("There is nothing to report yet. Call the module once.")
        figures = case.plain_bytes, case.schedule.peak, case.minimum_bytes, case.schedule.slowdown
        return Report(*figures, self._cases.made, tuple(_rows(case, case.schedule.routine, ())))

    def __getstate__(self) -> dict[str, Any]:
        return {"version": PICKLE_VERSION, "model": self.model, "options": asdict(self.options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"], PICKLE_VERSION)
        LeanModule.__init__(self, state["model"], Options(**state["options"]))


def _check(lean: nn.Module, modules: list[tuple[str, nn.Module]], arguments: Arguments) -> None:
    if lean.training:
        raise NotInferenceError("This module only runs inference. Call .eval() on it.")
    for name, module in modules:
        if module.training:
            what = f"{name} ({type(module).__name__})" if name else type(module).__name__
            raise NotInferenceError(
                f"{what} is in train mode. Call model.eval() first, or use memfit.optimize."
            )
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in arguments.tensors):
        raise NotInferenceError(
            "An input requires a gradient, and optimized inference computes none. Detach it, or "
            "use memfit.optimize."
        )


def _rows(case: Case, routine: Routine, within: tuple[str, ...]) -> Iterator[Row]:
    program = case.planner.program
    for op in routine.ops:
        if isinstance(op.call, Stretch):
            yield from _rows(case, op.call.body, (*within, op.note))
        elif op.origin >= 0 and (op.base is None or op.consumes):
            module = op.modules[-1][0].removeprefix("model.") if op.modules else ""
            result, form = op.results[0], op.note or "new"
            parts = " of ".join(reversed(within))
            yield Row(module, op.name, program.shape(result), program.nbytes(result), form, parts)
