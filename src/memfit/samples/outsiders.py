"""Under a clip, keeps gradients from weights that are not the model's, since nothing clips them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from memfit import _torch
from memfit.samples.errors import SampleError


class Outsiders:
    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        is_batch: Callable[[Tensor], bool],
        keep: Callable[[Any], object],
    ) -> None:
        """An input, for which `is_batch` holds, may get its gradient. `keep` takes each hook."""
        self._known = set(map(id, parameters))
        """Of the leaves that need no further hook."""
        self._is_batch, self._keep = is_batch, keep
        self._seen: set[Any] = set()

    def guard(self, tensor: Tensor) -> None:
        """A leaf, or the leaves of a graph that was built before the block."""
        pending = [tensor.grad_fn]
        if tensor.is_leaf:
            self._guard_leaf(tensor)
        while pending:
            if (node := pending.pop()) is None or node in self._seen:
                continue
            self._seen.add(node)
            pending += [each for each, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                self._guard_leaf(leaf)

    def _guard_leaf(self, leaf: Tensor) -> None:
        if id(leaf) not in self._known:
            self._known.add(id(leaf))
            self._keep(leaf.register_hook(functools.partial(self._refuse, leaf)))

    def _refuse(self, leaf: Tensor, gradient: Tensor | None) -> None:
        with _torch.without_dispatch_modes():
            if gradient is None or self._is_batch(leaf):
                return
        raise SampleError(
            f"A weight of shape {tuple(leaf.shape)} is no parameter of the model, and would get a "
            "gradient that is not clipped. Freeze it, or give per_sample a module that holds all "
            "the weights, such as nn.ModuleList([body, head])."
        )
