"""Follows gradients from where samples meet a parameter, down to that parameter.

Autograd's ops run as usual, and each result gets a recipe for any sample's share of it. That serves
any layer, and weights that are tied or computed. For `y = x @ (2 * w)`:

    grad_y             has owners: row `i` is sample `i`'s
    x.T @ grad_y       adds the samples up: a `Product`, whose share `i` is an outer product
    2 * that           is `Derived`: the same op on each share
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memfit import _torch
from memfit.ops import kinds
from memfit.ownership import flow
from memfit.ownership.calls import OpCall, tensors_in
from memfit.ownership.owners import Mixing, varying
from memfit.samples import layers
from memfit.samples.batch import Batch
from memfit.samples.convolutions import Convolution
from memfit.samples.derived import Derived, Strided
from memfit.samples.errors import SampleError
from memfit.samples.shares import Owned, Shares, Sum, Uniform

LARGE = 2**27
"""From so many multiplications, a weight's gradient is the sum of its samples'."""
_BY_FREQUENCY = (
    "An embedding with scale_grad_by_freq counts tokens over the whole batch, which mixes samples. "
    "Set scale_grad_by_freq=False."
)
_CUDNN_RNN = (
    "cuDNN's RNN kernel gives no per-sample gradients. Call the nn.RNN, nn.GRU or nn.LSTM module, "
    "or set torch.backends.cudnn.enabled = False."
)
_NORMS = kinds.LAYER_NORMS | {"native_group_norm", "native_batch_norm"}
_LAYERS: dict[tuple[str, int], type[layers.Layer]] = {
    ("sum", 0): layers.Total,
    ("mm", 0): layers.Product,
    ("bmm", 0): layers.Product,
    ("embedding_dense_backward", 0): layers.Embedding,
    ("convolution_backward", 1): Convolution,
    ("convolution_backward", 2): layers.ChannelBias,
} | {(f"{name}_backward", place): layers.Norm for name in _NORMS for place in (1, 2)}
"""By the op and the place of the result."""


class Backward:
    """A gradient's mark is its owners, or its shares once samples have been added up."""

    def __init__(self, batch: Batch, withhold: Callable[[Tensor], bool]) -> None:
        """`withhold` is asked whether a weight's gradient can be made from its shares later."""
        self.batch, self._withhold = batch, withhold
        self.marks: Any = WeakIdKeyDictionary()

    def shares_of(self, gradient: Tensor) -> Shares | None:
        mark: Tensor | Shares | None = self.marks.get(gradient)
        if isinstance(mark, Tensor):
            with _torch.sharing_versions():
                return Owned(gradient.detach(), mark, self.batch)
        return mark

    def follows(self, call: OpCall) -> bool:
        return not call.info.reads_shape_only and any(x in self.marks for x in call.tensors)

    def run(self, call: OpCall) -> Any:
        if call.name == "_cudnn_rnn_backward":
            raise SampleError(_CUDNN_RNN)
        if call["scale_grad_by_freq"]:
            raise SampleError(_BY_FREQUENCY)
        before, target = call, call.written
        if target is not None or call.info.reshapes_in_place:
            changed = call.tensors[0] if target is None else target
            old = changed.detach() if target is None else changed.clone()
            if changed in self.marks:
                self.marks[old] = self.marks[changed]
            before = call.with_tensors(lambda x: old if x is changed else x)
        base = None if target is None else _torch.base_of(target)
        old_base = None if base is None else self.marks.get(base)
        output = self._output_of(call)
        results = list(output) if isinstance(output, tuple | list) else [output]
        marks = self._marks_for(before, results)
        if target is not None:
            self._forget_aliases(target)
        for result, mark in zip(results, marks, strict=True):
            if mark is not None:
                self.marks[result] = mark
        if base is not None and target is not None:
            self._mark_base(base, old_base, target)
        return output

    def _output_of(self, call: OpCall) -> Any:
        """A large convolution's weight gradient is not computed twice."""
        if call.name != "convolution_backward" or not call["output_mask"][1]:
            return call.run()
        weight, (for_input, _, for_bias) = call["weight"], call["output_mask"]
        if call["grad_output"].numel() * weight[0].numel() < LARGE or not self._withhold(weight):
            return call.run()
        # oneDNN works out the weight's gradient whenever the bias's is asked for.
        to_input = call.with_arguments(output_mask=[for_input, False, False]).run()[0]
        to_bias = call["grad_output"].sum([0, *range(2, weight.dim())]) if for_bias else None
        return to_input, torch.zeros_like(weight), to_bias

    def _marks_for(self, call: OpCall, results: list[Any]) -> list[Tensor | Shares | None]:
        gradients = [x if _is_gradient(x) else None for x in results]
        if not any(x is not None for x in gradients) or self._adds_untracked(call):
            return [None] * len(results)
        if all(not isinstance(self.marks.get(x), Shares) for x in call.tensors):
            try:
                found = flow.owners_of(call, self.marks.get, tensors_in(results), is_backward=True)
                by_id = dict(zip(map(id, tensors_in(results)), found, strict=True))
                return [None if x is None else by_id[id(x)] for x in gradients]
            except Mixing:
                pass
        operands = {id(x): shares for x in call.tensors if (shares := self.shares_of(x))}
        return [
            None if result is None else self._mark_for(call, operands, result, place)
            for place, result in enumerate(gradients)
        ]

    def _mark_for(
        self, call: OpCall, operands: dict[int, Shares], result: Tensor, place: int
    ) -> Tensor | Shares:
        first, *others = operands.values()
        if call.name == "as_strided":
            return Strided(result, [(call.tensors[0], first)])
        is_plain_sum = call.name == "add" and call["alpha"] == 1
        if is_plain_sum and all(x.shape == result.shape for x in call.tensors):
            terms = [operands[id(x)] for x in call.tensors if id(x) in operands]
            return Sum(result, terms).settled()
        if isinstance(first, Owned) and not others and (dims := varying(first.owners)):
            kind = _LAYERS.get((call.name, place))
            if kind and (layer := kind(call, operands, result, place)).applies():
                return layer.settled()
            if (owners := _kept_owners(call, first.owners, dims, result, place)) is not None:
                return owners
        return Derived(call, operands, result, place).settled()

    def _adds_untracked(self, call: OpCall) -> bool:
        """A gradient that was not followed makes the sum unknown. Zeros stand for an unused one."""
        untracked = (x for x in call.tensors if x not in self.marks)
        return call.name in ("add", "sub", "cat", "stack") and any(map(is_nonzero, untracked))

    def _forget_aliases(self, target: Tensor) -> None:
        for alias in [x for x in self.marks if _torch.is_ordinary(x)]:
            if alias.untyped_storage() is target.untyped_storage():
                del self.marks[alias]

    def _mark_base(self, base: Tensor, old: Tensor | Shares | None, view: Tensor) -> None:
        new = self.marks.get(view)
        if not isinstance(old, Shares) and not isinstance(new, Shares):
            if (owners := flow.after_write(base, old, view, new)) is not None:
                self.marks[base] = owners
            return
        if isinstance(old, Tensor):
            old = Owned(base.clone(), old, self.batch)
        if isinstance(new, Tensor):
            new = Owned(view.clone(), new, self.batch)
        sources = [(base, old), (view, new or Uniform(torch.zeros_like(view), self.batch))]
        self.marks[base] = Strided(base, [(x, shares) for x, shares in sources if shares]).settled()


def _kept_owners(
    call: OpCall, owners: Tensor, dims: list[int], result: Tensor, place: int
) -> Tensor | None:
    """For the other results of ops that have a `Layer`."""
    if call.name == "native_batch_norm_backward" and dims == [1]:  # instance norm
        return owners.flatten() if place else owners
    if place or (call.name, 1) not in _LAYERS or call["train"]:
        return None
    apart = result.dim() - len(call["normalized_shape"]) if call.has("normalized_shape") else 1
    return owners if dims[-1] < apart else None


def is_nonzero(tensor: Tensor) -> bool:
    return bool((tensor.to_dense() if tensor.is_sparse else tensor).any())


def _is_gradient(result: Any) -> bool:
    is_real = isinstance(result, Tensor) and result.numel() > 0
    return is_real and (result.is_floating_point() or result.is_complex())
