"""The module that `optimize_inference` returns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import nn

from memfit import _torch
from memfit.device import capture
from memfit.errors import MemfitError, check_version
from memfit.inference.arguments import Arguments
from memfit.inference.cases import Case, Cases
from memfit.inference.routine import Routine
from memfit.inference.scheduler import Options
from memfit.inference.segment import Segment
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

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Case, Arguments]:
        _check(self, args, kwargs)
        with torch.no_grad():
            case, arguments = self._cases.case_for(args, kwargs)
        self.last_case = case
        return case, arguments

    @_torch.never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if capture.steps_aside(self):
            _check(self, args, kwargs)
            with torch.no_grad():
                return self.model(*args, **kwargs)
        case, arguments = self.prepare(args, kwargs)
        if not case.fits:
            raise case.refusal()
        with torch.no_grad(), _torch.without_cached_casts():
            results = case.run(arguments.tensors)
        return case.capture.finish(self.model, arguments, results)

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


def _check(lean: LeanModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if lean.training:
        raise NotInferenceError("This module only runs inference. Call .eval() on it.")
    for name, module in lean.model.named_modules():
        if module.training:
            what = f"{name} ({type(module).__name__})" if name else type(module).__name__
            raise NotInferenceError(
                f"{what} is in train mode. Call model.eval() first, or use memfit.optimize."
            )
    if torch.is_grad_enabled() and any(t.requires_grad for t in Arguments(args, kwargs).tensors):
        raise NotInferenceError(
            "An input requires a gradient, and optimized inference computes none. Detach it, or "
            "use memfit.optimize."
        )


def _rows(case: Case, routine: Routine, within: tuple[str, ...]) -> Iterator[Row]:
    program = case.scheduler.program
    for op in routine.ops:
        if isinstance(op.call, Segment):
            yield from _rows(case, op.call.body, (*within, op.note))
        elif op.origin >= 0 and (op.base is None or op.consumes):
            module = op.modules[-1][0].removeprefix("model.") if op.modules else ""
            result, form = op.results[0], op.note or "new"
            parts = " of ".join(reversed(within))
            yield Row(module, op.name, program.shape(result), program.nbytes(result), form, parts)
