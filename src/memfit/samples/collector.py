"""Takes each parameter's shares as backward reaches it, and makes the results at the end."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from memfit.errors import BudgetError
from memfit.samples import measures
from memfit.samples.batch import Batch
from memfit.samples.errors import SampleError
from memfit.samples.options import SampleOptions
from memfit.samples.shares import Shares, Stack
from memfit.utils.units import format_bytes


class Collector:
    def __init__(
        self, parameters: dict[str, nn.Parameter], options: SampleOptions, size: int
    ) -> None:
        self._parameters, self._options = parameters, options
        chosen, clips = options.chosen(size), options.clip is not None
        # Clipping needs the norms of all samples, whichever are reported.
        self._places = chosen if clips else None
        self._count = size if chosen is None else len(chosen)
        whole = sum(parameter.nbytes for parameter in parameters.values())
        self.batch = Batch(size, None if clips else chosen, options.budget, options.method, whole)
        self._scale = float(size if options.reduction == "mean" else 1)
        self._waiting: dict[str, Shares] = {}
        self._measured: dict[str, dict[str, Tensor]] = {}

    def add(self, name: str, shares: Shares) -> None:
        # What is not a stack yet is smaller than one, and so best left until activations are gone.
        is_early = "grad" in self._options.wanted and not isinstance(shares, Stack)
        if is_early or self._options.clip is not None:
            self._waiting[name] = shares
        else:
            self._measure(name, shares)

    def finish(self, withheld: set[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The results by quantity and name, and the batch gradients of the `withheld`."""
        squares, weights = self._clipping()
        gradients = {}
        for name in sorted(self._waiting, key=lambda n: -sum(self._waiting[n].held.values())):
            shares = self._waiting.pop(name)
            self._measure(name, shares, squares.get(name))
            if weights is not None and not self.batch.needed:
                gradients[name] = shares.weighted(weights.to(shares.device))
            del shares
        if least := self.batch.needed:
            raise BudgetError(
                f"One sample's gradient takes {format_bytes(least)} to work out, which is over the "
                f"budget. The least that fits is budget={least}.",
                least,
            )
        for name in withheld & self._measured.keys() - gradients.keys():
            gradients[name] = self._measured[name]["grad"].sum(0).div_(self._scale)
        return self._results(), gradients

    def _clipping(self) -> tuple[dict[str, Tensor], Tensor | None]:
        if self._options.clip is None or not self._waiting:
            return {}, None
        squares = {
            name: measures.squared_norms(shares, is_bound=True).mul_(self._scale**2)
            for name, shares in self._waiting.items()
        }
        norms = _total(squares).sqrt()
        if broken := norms.isfinite().logical_not().nonzero().flatten().tolist():
            name = next(
                (x for x, each in squares.items() if not each.isfinite().all()), "the model"
            )
            raise SampleError(
                f"The norm of the gradient of {name} is NaN or infinite for the samples {broken}, "
                "so they can't be clipped. Look for such values in the inputs, or for an overflow."
            )
        return squares, (self._options.clip / norms).clamp_max(1)

    def _measure(self, name: str, shares: Shares, squares: Tensor | None = None) -> None:
        wanted = self._options.wanted - ({"norm"} if squares is not None else set())
        found = self._measured[name] = measures.measure(shares, wanted, self._scale, self._places)
        if squares is not None:
            found["squares"] = squares if self._places is None else squares[self._places]

    def _results(self) -> dict[str, Any]:
        wanted = self._options.wanted
        found = {
            name: self._measured.get(name) or measures.blanks(parameter, wanted, self._count)
            for name, parameter in self._parameters.items()
        }
        results: dict[str, Any] = {
            key: {name: each[key] for name, each in found.items()} for key in wanted - {"norm"}
        }
        if "norm" in wanted:
            squares = {name: each["squares"] for name, each in found.items()}
            results["norms"] = {name: each.sqrt() for name, each in squares.items()}
            results["norm"] = _total(squares).sqrt()
        return results


def _total(squares: dict[str, Tensor]) -> Tensor:
    device = next(iter(squares.values())).device
    return torch.stack([each.to(device) for each in squares.values()]).sum(0)
