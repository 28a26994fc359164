"""`Samples`: what `per_sample` gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from memfit.samples.errors import NotComputedError

QUANTITIES = "grad", "norm", "second_moment", "variance"


class ByParameter(dict[str, Tensor]):
    """By the names of `named_parameters`. A tied weight also answers to its other names."""

    aliases: Mapping[str, str] = {}

    def __missing__(self, name: str) -> Tensor:
        if self.aliases.get(name, name) != name:
            return self[self.aliases[name]]
        raise KeyError(f"{name!r} is not the name of a parameter that requires a gradient.")


class Samples:
    """Filled in when the backward pass ends."""

    def __init__(self, wanted: frozenset[str], aliases: Mapping[str, str]) -> None:
        self._wanted, self._aliases = wanted, aliases
        self._results: dict[str, Any] | None = None

    @property
    def grad(self) -> dict[str, Tensor]:
        """`(batch, *shape)`: the gradient of each sample's own loss, before any clipping."""
        return self._by_parameter("grad")

    @property
    def norms(self) -> dict[str, Tensor]:
        """`(batch,)`, for each parameter."""
        return self._by_parameter("norm", "norms")

    @property
    def norm(self) -> Tensor:
        """`(batch,)`, over all parameters."""
        norm: Tensor = self._read("norm")
        return norm

    @property
    def second_moment(self) -> dict[str, Tensor]:
        """The mean of the samples' squared gradients."""
        return self._by_parameter("second_moment")

    @property
    def variance(self) -> dict[str, Tensor]:
        """The second moment less the square of the mean."""
        return self._by_parameter("variance")

    def __repr__(self) -> str:
        return f"Samples({', '.join(name for name in QUANTITIES if name in self._wanted)})"

    def _fill(self, results: dict[str, Any]) -> None:
        for key in results.keys() - {"norm"}:
            results[key] = ByParameter(results[key])
            results[key].aliases = self._aliases
        self._results = results

    def _by_parameter(self, quantity: str, key: str | None = None) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = self._read(quantity, key)
        return tensors

    def _read(self, quantity: str, key: str | None = None) -> Any:
        if quantity not in self._wanted:
            raise NotComputedError(
                f'"{quantity}" was not asked for. Name it, as in per_sample(model, "{quantity}").'
            )
        if self._results is None:
            raise NotComputedError(
                "No backward pass has finished. Call backward() on the loss inside the with block, "
                "and read the results after that."
            )
        return self._results[key or quantity]
