"""Under a clip, follows the samples through a user's own code in the backward pass.

torch's derivatives keep apart what the forward pass has kept apart. A hook or a custom `Function`
need not, as with `gradient / gradient.norm()`. So their ops are followed like a forward pass.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from memfit import _torch
from memfit.samples.errors import SampleError
from memfit.samples.forward import Forward
from memfit.samples.marks import Kind, Owners, is_kind
from memfit.samples.rescaling import Gradients

Hook = Callable[[Tensor], Any]


class GradientCode:
    def __init__(self, forward: Forward, keep: Callable[[Any], object]) -> None:
        """`keep` is given each hook's handle."""
        self._forward, self._keep = forward, keep
        self._key = object()
        self._node: Any = None

    @property
    def is_running(self) -> bool:
        """Not in a forward or backward pass that such code starts, as a checkpoint does."""
        is_in_node = self._node is not None and self._node is _torch.running_node()
        return is_in_node and not torch.is_grad_enabled()

    def watched_hook(self, tensor: Tensor, hook: Hook) -> Hook:
        if not (owners := self._owners_of(tensor)):
            return hook
        reference = weakref.ref(self)  # the hook may outlive the block

        def watched(gradient: Tensor) -> Any:
            if not (code := reference()):
                return hook(gradient)
            code._enter({0: owners}, (gradient,))
            changed = hook(gradient)
            code._leave("A hook", (gradient if changed is None else changed,))
            return changed

        return watched

    def watch_function(self, tensor: Tensor) -> None:
        """If the tensor comes from one. A module's backward hooks hang on such nodes too."""
        is_custom = isinstance(tensor.grad_fn, BackwardCFunction)
        if not is_custom or not (owners := self._owners_of(tensor)):
            return
        node: Any = tensor.grad_fn
        metadata = node.metadata
        if self._key not in metadata:
            marks = metadata.setdefault(self._key, {})
            self._keep(node.register_prehook(functools.partial(self._enter, marks)))
            self._keep(node.register_hook(self._leave_function))
        metadata[self._key][tensor.output_nr] = owners

    def _owners_of(self, tensor: Tensor) -> Owners | None:
        state = self._forward.state_of(tensor)
        mark = state.settled().sure if state else None
        return Owners(mark.numbers, is_learned=True) if isinstance(mark, Owners) else None

    def _enter(self, marks: dict[int, Owners], gradients: Gradients) -> None:
        self._node = _torch.running_node()
        for place, owners in marks.items():
            if (gradient := gradients[place]) is not None:
                self._forward.assign(gradient, owners)

    def _leave_function(self, gradients: Gradients, _: Gradients) -> None:
        self._leave(_torch.running_node().name(), gradients)

    def _leave(self, name: str, gradients: Gradients) -> None:
        """A total is let through, since a weight's gradient is one."""
        self._node = None
        with _torch.without_dispatch_modes():
            states = [self._forward.state_of(x) for x in gradients if x is not None]
            if any(x and is_kind(x.mark(), Kind.ANY, Kind.NORM, Kind.PAIRS) for x in states):
                raise SampleError(
                    f"{name} mixes the samples' gradients in the backward pass, so no clip bounds "
                    "them. Let it change each sample's rows by themselves, or leave it out."
                )
