"""By what factor each gradient and workspace of a measured call changes, given its values' factors.

A call at other sizes shows the bytes of its values, and nothing of its backward pass. But a
gradient has the shape of a forward tensor, and a workspace goes with its kernel's tensors:

    measured at 300 tokens     at 450
    value     [300, 256]       1.5       seen
    value     [300, 300]       2.25      seen
    gradient  [300, 256]       1.5       like the values of that shape, or else of as many elements
    gradient  [256, 256]       1         it ends up in a parameter's `.grad`

Where the values that a gradient may go with disagree, there is an upper and a lower factor.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch

from memfit.analysis.loads import Block
from memfit.layout import Layout
from memfit.plan.tables import Array
from memfit.tape.records import OpRecord

THREAD_BYTES = 2**20
"""What a kernel may take for each thread, in tiles whose size does not go with its tensors."""
COPIES = 3
"""A workspace of more than so many times its kernel's tensors is not just copies of them."""


class Groups:
    """Lists of indices, none of them empty, laid end to end."""

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        self.members = np.fromiter(chain.from_iterable(groups), np.intp)
        self._starts = np.fromiter(accumulate(map(len, groups), initial=0), np.intp)[:-1]

    def reduce(self, how: np.ufunc, by_member: Array) -> Array:
        reduced: Array = how.reduceat(by_member, self._starts)
        return reduced


class Lookalikes:
    """For each gradient block, the tensors whose factor it may have.

    Those are numbered as the values, then the call's inputs, and last one that never changes.
    """

    def __init__(
        self,
        ops: Sequence[OpRecord],
        value_bytes: Sequence[int],
        inputs: Sequence[torch.Size],
        blocks: Sequence[Block],
    ) -> None:
        """`value_bytes` has 0 for sources, whose storages say nothing of the tensors in them."""
        fixed = len(value_bytes) + len(inputs)
        alike: defaultdict[object, set[int]] = defaultdict(set)

        def add(size: Sequence[int], tensor: int) -> None:
            alike[tuple(size)].add(tensor)
            alike[math.prod(size)].add(tensor)

        for value, layout in {pair for op in ops for pair in tensors_of(op)}:
            if layout.nbytes == value_bytes[value]:
                add(layout.size, value)
        for place, shape in enumerate(inputs):
            add(shape, len(value_bytes) + place)
        for size in {block.size for block in blocks if block.is_for_parameter}:
            add(size, fixed)
            add(size[::-1], fixed)

        numbers: dict[frozenset[int], int] = {}
        kinds = {
            key: numbers.setdefault(frozenset(each), len(numbers)) for key, each in alike.items()
        }
        of_parameters = numbers.setdefault(frozenset([fixed]), len(numbers))
        found: list[int] = []
        for block in blocks:
            kind = kinds.get(block.size, kinds.get(math.prod(block.size)))
            if block.is_for_parameter:
                kind = of_parameters
            elif kind is None:  # the gradient of a part of a value: between its causes' and 1
                groups = list(numbers)
                causes = frozenset([fixed]).union(*(groups[found[each]] for each in block.causes))
                kind = numbers.setdefault(causes, len(numbers))
            found.append(kind)
        self._groups = Groups([sorted(group) for group in numbers])
        self._kinds = np.array(found, np.intp)

    def factors(self, of_tensors: Array, is_upper: bool) -> Array:
        how = np.maximum if is_upper else np.minimum
        factors: Array = self._groups.reduce(how, of_tensors[self._groups.members])[self._kinds]
        return factors


class KernelFacts(NamedTuple):
    workspace: int
    tensors: Sequence[int]
    """Indices into the factors that `Workspaces.at` is given."""
    outside_bytes: int
    """Of the weights and inputs that it reads."""
    is_convolution: bool


class Workspaces:
    """Those of many kernels. Only one that is measured is known, so the bounds are wide."""

    def __init__(self, kernels: Sequence[KernelFacts], tensor_bytes: Array) -> None:
        self._count = len(kernels)
        self._places = [i for i, k in enumerate(kernels) if k.workspace > 0 or k.is_convolution]
        kernels = [kernels[place] for place in self._places]
        self._tensors = Groups([kernel.tensors for kernel in kernels])
        self._member_bytes = tensor_bytes[self._tensors.members]
        self._measured = np.array([max(kernel.workspace, 0) for kernel in kernels], np.float64)
        self._outside = np.array([kernel.outside_bytes for kernel in kernels], np.float64)
        self._convolves = np.array([kernel.is_convolution for kernel in kernels], np.bool_)
        self._threads = torch.get_num_threads()
        total = self._tensors.reduce(np.add, self._member_bytes) + self._outside
        measured, tiles = self._measured, self._threads * THREAD_BYTES
        # What is not copies of the tensors may stay as it is, or go with the square of their
        # size. No convolution's does the latter.
        beyond = np.where(
            self._convolves, np.maximum(measured - total, 0), np.minimum(measured, tiles)
        )
        self._unexplained = np.where(measured > COPIES * total, measured, beyond)
        self._latent = np.where(self._convolves & (measured < total / 4), total, 0)

    def at(self, factors: Array, is_upper: bool, may_switch: bool) -> Array:
        """`may_switch` says that convolutions may start or stop copying their tensors."""
        tensors, measured, unexplained = self._tensors, self._measured, self._unexplained
        own = factors[tensors.members]
        unchanged = tensors.reduce(np.add, self._member_bytes * (own == 1)) + self._outside
        # Each thread may have a copy of a weight's gradient.
        fixed = np.minimum(measured, (self._threads + 1) * unchanged + unexplained)
        factor = tensors.reduce(np.fmax if is_upper else np.fmin, np.where(own == 1, np.nan, own))
        factor = np.nan_to_num(factor, nan=1)
        slowest = fixed + factor * (measured - fixed)
        quickest = factor * (measured + (factor - 1) * unexplained * ~self._convolves)
        scaled = np.maximum(slowest, quickest) if is_upper else np.minimum(slowest, quickest)
        if may_switch and is_upper:
            scaled = np.maximum(scaled, self._latent * np.maximum(factor, 1))
        elif may_switch:
            scaled *= ~self._convolves
        found = np.zeros(self._count)
        found[self._places] = scaled
        return found


def tensors_of(op: OpRecord) -> Iterable[tuple[int, Layout]]:
    """The values that an op reads and creates, each as it sees it."""
    yield from ((ref.value, ref.layout) for ref in op.refs if ref.value >= 0)
    yield from zip(op.outputs, op.layouts, strict=False)
