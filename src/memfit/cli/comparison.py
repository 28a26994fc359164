"""A plain step beside an optimized one: measured peak, time, and whether the gradients agree."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

import memfit
from memfit.cli.cases import Case
from memfit.cli.catalog import Subject
from memfit.cli.usage import UsageError
from memfit.device import HOST
from memfit.device.peak import peak_bytes, time_ratio
from memfit.profiling.rows import tensor_bytes
from memfit.profiling.step import default_loss
from memfit.utils.nested import tensors_in

MakeOptimizer = Callable[..., torch.optim.Optimizer]


@dataclass
class Comparison:
    """Without gradients there is only the plain peak."""

    grad: str
    plain_bytes: int | None = None
    optimized_bytes: int | None = None
    time_ratio: float | None = None
    gradients_equal: bool | None = None
    note: str = ""
    weights_equal: bool | None = None
    """After the steps of an optimizer."""
    difference: float | None = None
    """Where rounding may differ: the norm of the gradients' difference, over their own."""


@dataclass
class CompiledComparison(Comparison):
    """The optimized step is compiled, and the plain one is not."""

    compiled_bytes: int | None = None
    """This, the next and `difference` are for `torch.compile` without memfit."""
    compiled_time_ratio: float | None = None


class NothingToDifferentiateError(UsageError):
    pass


class _Step:
    """Training steps of one copy of the model."""

    def __init__(
        self, subject: Subject, batch: Tensor, case: Case, optimizer: MakeOptimizer | None
    ) -> None:
        self.subject = replace(subject, model=copy.deepcopy(subject.model))
        model = self.subject.model
        self.batch = batch.clone()
        # A frozen model, as for saliency maps, is run in eval mode.
        model.train(case is not Case.INPUT)
        self.leaves: list[Tensor] = [p for p in case.parameters(model) if p.requires_grad]
        model.requires_grad_(False)
        if case.includes_input and batch.is_floating_point():
            self.leaves.append(self.batch)
        for leaf in self.leaves:
            leaf.requires_grad_()
        trained = [leaf for leaf in self.leaves if leaf is not self.batch]
        self.optimizer = optimizer(trained) if optimizer and trained else None

    def clear(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def __call__(self) -> None:
        self.clear()
        torch.manual_seed(0)
        with torch.set_grad_enabled(bool(self.leaves)):
            loss = default_loss(self.subject(self.batch))
        if self.leaves:
            loss.backward()
        if self.optimizer:
            self.optimizer.step()

    def peak(self) -> int:
        self.clear()
        return peak_bytes(self, self.batch.device)

    def later_peak(self) -> int:
        self()
        return self.peak()

    def whole_peak(self) -> int:
        """Over the first step, which makes the optimizer's state, and one that has it."""
        model = self.subject.model
        held = tensor_bytes([*model.parameters(), *model.buffers(), self.batch])
        return held + peak_bytes(self._twice, self.batch.device)

    def _twice(self) -> None:
        self()
        self()


def compare_training(
    subject: Subject,
    batch: Tensor,
    case: Case,
    options: dict[str, Any],
    rounds: int,
    announce: Callable[[str], object],
    optimizer: MakeOptimizer | None = None,
    backend: str | None = None,
) -> Comparison:
    """With a `backend`, the optimized model is compiled."""
    plain, is_whole = _Step(subject, batch, case, optimizer), optimizer or options.get("memory")
    if not plain.leaves and case is not Case.NO_GRAD:
        raise NothingToDifferentiateError(
            f"--grad {case} leaves nothing to differentiate in this model. Try --grad params."
        )
    announce(f"{case}: plain step")
    with subject.blaming_the_shape(batch):
        plain_bytes = plain.whole_peak() if is_whole else plain.peak()
    if case is Case.NO_GRAD:
        return Comparison(case, plain_bytes)

    lean = _Step(subject, batch, case, optimizer)
    memfit.optimize(lean.subject.model, **options)
    if backend:
        alone = _Step(subject, batch, case, optimizer)
        steps, measure = (plain, alone, lean), _Step.whole_peak if is_whole else _Step.later_peak
        row = _compare_compiled(*steps, backend, measure, rounds, announce, case)
        return replace(row, plain_bytes=plain_bytes)
    announce(f"{case}: measuring and planning")
    if is_whole:
        optimized_bytes, equal = lean.whole_peak(), True
    else:
        lean()
        equal = _same_gradients(plain, lean)
        announce(f"{case}: optimized step")
        for step in (plain, lean, plain):  # memfit's second step may try other tiles
            step()
        optimized_bytes = lean.peak()
    equal = equal and _same_gradients(plain, lean)
    same_weights = all(map(same_bits, plain.leaves, lean.leaves)) if plain.optimizer else None
    difference = None if options.get("exact", True) else _difference(plain, lean)
    announce(f"{case}: timing")
    ratio = time_ratio(plain, lean, rounds, batch.device)
    return Comparison(
        case, plain_bytes, optimized_bytes, ratio, equal, "", same_weights, difference
    )


def _compare_compiled(
    plain: _Step,
    alone: _Step,
    lean: _Step,
    backend: str,
    measure: Callable[[_Step], int],
    rounds: int,
    announce: Callable[[str], object],
    case: Case,
) -> CompiledComparison:
    """Compiled dropout may draw other masks than eager's, so `alone` has the gradients to match."""
    torch.compiler.reset()  # Dynamo compiles one function only so often
    row = CompiledComparison(case)
    for step in alone, lean:
        step.subject.model = cast(nn.Module, torch.compile(step.subject.model, backend=backend))
    announce(f"{case}: compiling")
    row.compiled_bytes = measure(alone)
    announce(f"{case}: planning and compiling")
    row.optimized_bytes = measure(lean)
    lean.subject.model.load_state_dict(alone.subject.model.state_dict())
    alone()
    lean()
    row.difference, row.gradients_equal = _difference(alone, lean), _same_gradients(alone, lean)
    announce(f"{case}: timing")
    row.compiled_time_ratio = time_ratio(plain, alone, rounds, plain.batch.device)
    row.time_ratio = time_ratio(plain, lean, rounds, plain.batch.device)
    return row


@dataclass
class InferenceComparison:
    plain_bytes: int
    optimized_bytes: int
    time_ratio: float
    difference: float
    """The largest in any output, over that output's largest magnitude."""


@torch.no_grad()
def compare_inference(
    subject: Subject, batch: Tensor, budget: Any, rounds: int, announce: Callable[[str], object]
) -> InferenceComparison:
    subject.model.eval()
    outputs: list[Any] = []
    announce("plain call")
    with subject.blaming_the_shape(batch):
        plain_bytes = peak_bytes(lambda: outputs.append(subject(batch)), batch.device)
    announce("exporting and planning")
    model = memfit.optimize_inference(subject.model, *subject.arguments(batch), budget=budget)
    lean = replace(subject, model=model)
    optimized_bytes = peak_bytes(lambda: outputs.append(lean(batch)), batch.device)
    pairs = zip(*map(tensors_in, outputs), strict=True)
    differences = [relative_difference(a, b) for a, b in pairs if a.numel()]
    announce("timing")
    ratio = time_ratio(lambda: subject(batch), lambda: lean(batch), rounds, batch.device)
    return InferenceComparison(plain_bytes, optimized_bytes, ratio, max(differences, default=0.0))


def relative_difference(expected: Tensor, other: Tensor) -> float:
    """The largest in any element, over the largest expected magnitude."""
    expected, other = (
        tensor.to(HOST).double() for tensor in (expected, other)
    )  # MPS has no double
    return float((other - expected).abs().max() / expected.abs().max().clamp(1e-30))


def same_bits(expected: Tensor, other: Tensor) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return torch.equal(bits(expected), bits(other))


def _gradients(step: _Step) -> list[Tensor]:
    return [
        leaf.new_empty(0) if leaf.grad is None else leaf.grad.to_dense() for leaf in step.leaves
    ]


def _difference(plain: _Step, lean: _Step) -> float:
    expected, actual = (torch.cat([g.flatten() for g in _gradients(s)]) for s in (plain, lean))
    return float((actual - expected).norm() / expected.norm().clamp(1e-30))


def _same_gradients(plain: _Step, lean: _Step) -> bool:
    return all(map(same_bits, _gradients(plain), _gradients(lean)))
