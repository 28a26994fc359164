"""What plain PyTorch gives, and whether another run agrees with it.

Some kernels add in no fixed order, so plain PyTorch may differ from itself. That is judged tensor
by tensor: one that it repeats must be equal bit for bit, and any other must be about as close as
plain runs are to each other.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from memfit.cli.check.networks import Network
from memfit.cli.check.results import FailedError, SkippedError
from memfit.cli.check.steps import STEPS, Trace, Training
from memfit.cli.comparison import relative_difference, same_bits
from memfit.ops import settings
from memfit.utils.text import first_line

Result = TypeVar("Result")

_SPARE_RUNS = 4
"""Two plain runs may agree by chance, so more are made before a difference is called memfit's."""
_MARGIN = 8
"""How many times the largest difference between plain runs another run may differ by."""
_LARGEST_NOISE = 0.02
"""With more than this, the margin would let a wrong result through."""


class _Difference(NamedTuple):
    step: int
    name: str
    size: float
    """The largest in any element, over the plain tensor's largest magnitude."""


class Reference:
    def __init__(
        self, network: Network, device: torch.device, autocast: torch.dtype | None = None
    ) -> None:
        self.new_training = partial(Training, network, device, autocast)
        self._noise: dict[str, float] = {}
        self._spare_runs, self._determinism = _SPARE_RUNS, "error"
        try:
            self._trace = self._first_run()
        except NotImplementedError as error:
            raise SkippedError(f"plain PyTorch lacks an op here ({first_line(error)})") from error
        except Exception as error:
            raise FailedError(
                f"plain PyTorch fails, without memfit: {first_line(error)}"
            ) from error
        # Not the first run's, in which cuBLAS and cuDNN take their lasting workspaces.
        self.plain_bytes = max(self._run_again().peaks, default=None)

    def deterministically(self, work: Callable[[], Result]) -> Result:
        def switched(undo: settings.Undo) -> Result:
            undo.append(partial(settings.apply, settings.current(settings.ANY_OP), []))
            torch.set_deterministic_debug_mode(self._determinism)
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*deterministic")
                return work()

        return settings.with_undo(switched)

    def agreement(self, trace: Trace) -> str:
        """Says how well the run agrees. Raises if it does not, or if there is no telling."""
        while (wrong := self._unexplained(trace)) and self._spare_runs:
            self._spare_runs -= 1
            self._run_again()
        if wrong:
            step, name, size = wrong[0]
            noise = self._noise.get(name)
            plain = "repeats it" if noise is None else f"varies by {noise:.0e}"
            raise FailedError(
                f"step {step}: {name} differs by {size:.0e}, and plain PyTorch {plain}; "
                f"{len({each.name for each in wrong})} of {len(trace.steps[0])} tensors differ"
            )
        if not self._noise:
            return f"equal in {STEPS} steps"
        name, noise = max(self._noise.items(), key=lambda item: item[1])
        if noise > _LARGEST_NOISE:
            raise SkippedError(f"plain PyTorch does not repeat {name}: it varies by {noise:.0e}")
        return (
            f"equal in {STEPS} steps, but for {len(self._noise)} of {len(trace.steps[0])} tensors "
            f"that vary as they do in plain PyTorch (by {noise:.0e})"
        )

    def _first_run(self) -> Trace:
        # "warn" alone won't do: under it, attention keeps its kernels that don't repeat.
        try:
            return self.deterministically(self.new_training().trace)
        except RuntimeError as error:
            if "deterministic" not in str(error).lower():
                raise
        self._determinism = "warn"
        return self.deterministically(self.new_training().trace)

    def _run_again(self) -> Trace:
        trace = self.deterministically(self.new_training().trace)
        for _, name, size in self._differences(trace):
            self._noise[name] = max(self._noise.get(name, 0.0), size)
        return trace

    def _unexplained(self, trace: Trace) -> list[_Difference]:
        return [
            each
            for each in self._differences(trace)
            if each.name not in self._noise or each.size > _MARGIN * self._noise[each.name]
        ]

    def _differences(self, trace: Trace) -> Iterator[_Difference]:
        for step, (plain, other) in enumerate(zip(self._trace.steps, trace.steps, strict=True), 1):
            for name, expected in plain.items():
                if not same_bits(expected, other[name]):
                    yield _Difference(step, name, _distance(expected, other[name]))


def _distance(expected: Tensor, other: Tensor) -> float:
    if expected.shape != other.shape:
        return math.inf
    size = relative_difference(expected, other)
    return math.inf if math.isnan(size) else size
