"""`ReversibleSequential`, which lowers its blocks to steps and walks through them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from memfit import _torch
from memfit.budgets import checked_flag
from memfit.device import META, capture
from memfit.nn import branches, hooks
from memfit.nn.frame import ReversibleFrame
from memfit.nn.layers import Coupling
from memfit.nn.lowering import Lowered, keyword_takers, lower
from memfit.nn.tensor_snapshot import MutationGuards
from memfit.nn.walk import Walk
from memfit.ops.context_snapshot import stop_caching_casts
from memfit.ops.settings import Undo, with_undo


class ReversibleSequential(nn.Module):
    """Runs blocks that have an `inverse`, and stores none of their activations.

    Args:
        blocks: Modules from one tensor, or several, to one or several.
        exact: Whether additive couplings add in fixed point, so that backward gets their inputs
            back bit for bit. Other blocks are inverted in floating point.
        keep_every: Keep the input of every k-th block, which spares backward the recomputing
            that an inverse costs where it drifts.

    Attributes:
        enabled: False gives the same outputs with ordinary autograd.
        drift: The largest relative error of a rebuilt activation that the last backward pass used.
    """

    def __init__(
        self, *blocks: nn.Module, exact: bool = True, keep_every: int | None = None
    ) -> None:
        super().__init__()
        if keep_every is not None and (type(keep_every) is not int or keep_every < 1):
            raise ValueError(f"keep_every={keep_every!r} must be a whole number of at least 1.")
        for index, block in enumerate(blocks):
            branches.check_has_inverse(block, _name_of(str(index), block))
            self.add_module(str(index), block)
        self.exact, self.keep_every = checked_flag("exact", exact), keep_every
        self.enabled, self.drift, self._pass = True, 0.0, -1

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def forward(self, *inputs: Tensor, **kwargs: Any) -> Any:
        """Each keyword argument goes on to the branches and blocks that take it."""
        return self._dispatch(inputs, kwargs, None)

    def forward_with_log_det(self, *inputs: Tensor, **kwargs: Any) -> tuple[Any, Tensor]:
        """Also the logarithm of the Jacobian's determinant, for each sample."""
        for name, block in self._blocks():
            if not hasattr(block, "forward_with_log_det"):
                raise TypeError(f"{name} needs a forward_with_log_det that returns (y, log_det).")
        terms: list[Tensor] = []
        output = self._dispatch(inputs, kwargs, terms)
        return output, sum(terms, inputs[0].new_zeros(len(inputs[0])))

    def inverse(self, *outputs: Tensor, **kwargs: Any) -> Any:
        """In floating point, since the outputs have been rounded to that."""
        self._check(outputs, kwargs)
        for name, block in reversed(list(self._blocks())):
            result = block.inverse(*map(torch.clone, outputs), **_keywords(block, kwargs))
            outputs = branches.as_tensors(result, f"The inverse of {name}")
        return branches.single_or_tuple(outputs)

    def extra_repr(self) -> str:
        return f"exact={self.exact}" + f", keep_every={self.keep_every}" * bool(self.keep_every)

    def _blocks(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, block in self._modules.items():
            if _is_nested(block):
                yield from block._blocks(f"{prefix}{name}.")
            elif block is not None:
                yield _name_of(prefix + name, block), block

    def _nest(self, lowered: Iterator[Lowered], prefix: str = "") -> list[Lowered]:
        """`lowered` has one for each of `_blocks`. A nested sequence may have hooks of its own."""
        found = []
        for name, block in self._modules.items():
            if _is_nested(block):
                inner = block._nest(lowered, f"{prefix}{name}.")
                found.append(Lowered(_name_of(prefix + name, block), block, inner=inner))
            elif block is not None:
                found.append(next(lowered))
        return found

    def _check(self, inputs: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        branches.as_tensors(inputs, "The input of ReversibleSequential")
        takers = (f for _, block in self._blocks() for f in keyword_takers(block))
        branches.check_keywords(takers, kwargs)

    def _dispatch(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            return torch.compiler.disable(self._run)(*arguments)
        return self._run(*arguments)

    @_torch.never_compiled  # the compiler may have passed over `_dispatch`, and still be on
    def _run(
        self, inputs: tuple[Tensor, ...], kwargs: dict[str, Any], terms: list[Tensor] | None
    ) -> Any:
        self._check(inputs, kwargs)
        # A tracer can follow neither fixed point, whose scale depends on the data, nor a rebuild.
        has_no_data = inputs[0].device == META or capture.steps_aside(self)
        is_traced = torch.compiler.is_exporting() or _torch.is_transforming() or has_no_data
        exact = self.exact and not is_traced
        blocks = self._nest(lower(list(self._blocks()), exact, self.keep_every))
        recomputes = self.enabled and torch.is_grad_enabled() and not is_traced
        modules = list(self.modules()) if recomputes else []

        def walk_through(undo: Undo) -> Any:
            stop_caching_casts(undo)
            new_frame = None
            # A lazy module's first call draws its weights, and can't be replayed.
            if recomputes and not any(map(_is_uninitialized, modules)):
                new_frame = partial(ReversibleFrame, MutationGuards(modules), self._note_drift)
            walk = Walk(inputs, terms, new_frame, is_traced)
            walk.through(blocks, kwargs)
            return walk.finish()

        return with_undo(walk_through)

    def _note_drift(self, error: float) -> None:
        if self._pass != _torch.backward_pass_id():
            self.drift, self._pass = 0.0, _torch.backward_pass_id()
        self.drift = max(self.drift, error)


def _is_nested(block: Any) -> TypeGuard[ReversibleSequential]:
    """Whether it is a sequence whose blocks can join those around it."""
    is_plain = type(block) is ReversibleSequential and "forward" not in vars(block)
    return is_plain and hooks.may_skip_call(block)


def _is_uninitialized(module: nn.Module) -> bool:
    return any(t is not None and nn.parameter.is_lazy(t) for t in _torch.own_tensors(module))


def _name_of(index: str, block: object) -> str:
    return f"block {index} ({type(block).__name__})"


def _keywords(block: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those for the block's inverse."""
    takers = keyword_takers(block) if isinstance(block, Coupling) else (block.inverse,)
    return {key: kwargs[key] for f in takers for key in branches.keywords_for(f, kwargs)}
