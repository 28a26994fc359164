"""Rules that users add."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.device import HOST
from memfit.layout import Layout, flat
from memfit.rules import bits, needs
from memfit.rules.codec import Codec

Answer = Literal["shape", "whole"] | tuple[Callable[[Tensor], Tensor], float, float]


def register_rule(name: str, node: str, slot: str, need: Answer | Callable[[Any], Answer]) -> None:
    """Teach memfit what backward needs of one more saved tensor.

    memfit trusts the rule, so a wrong one gives wrong gradients.

    Args:
        name: What `optimize(rules=...)` calls it. Several slots may share a name.
        node: The autograd node, as `type(output.grad_fn).__name__` gives it.
        slot: The saved tensor: "self" for the one that the node shows as `_saved_self`.
        need: "shape" if backward reads no element. `(test, off, on)` if it reads only the answer
            to an elementwise `test`; `off` is a number that fails it and `on` one that passes.
            Or a function from the node to either of these, or to "whole".
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"A rule's name must be a string, not {name!r}.")
    slots = _torch.slots_of(node) if isinstance(node, str) else None
    if slots is None:
        raise ValueError(
            f"{node!r} is not one of torch's autograd nodes. Use type(output.grad_fn).__name__, "
            'which gives a name such as "HardshrinkBackward0".'
        )
    if slot not in slots:
        raise ValueError(f"{node} saves no tensor named {slot!r}. It saves: {list(slots)}.")
    if not callable(need):
        _need_for(need, torch.float32, None)

    def rule(found: Any, saved: Layout) -> needs.Need:
        if not saved.dtype.is_floating_point or saved.negative:
            return "whole"
        identity = rule, repr(_torch.all_settings(found))
        return _need_for(need(found) if callable(need) else need, saved.dtype, identity)

    needs.add_rule(name, node, slot, rule)


@dataclass(frozen=True)
class CustomMask(Codec):
    exact = False
    identity: Hashable
    """Stands for `test`, which may be a new function for every node."""
    dtype: torch.dtype
    pair: tuple[float, float]
    test: Callable[[Tensor], Tensor] = field(compare=False)

    def code_bytes(self, nbytes: int) -> int:
        return bits.packed_bytes(nbytes, self.dtype)

    def encode(self, storage: UntypedStorage) -> Tensor:
        data = flat(storage, self.dtype)
        code = data.new_empty(self.code_bytes(storage.nbytes()), dtype=torch.uint8)
        bits.pack_with_torch(data, self.test, code)
        return code

    def decode(self, code: Tensor, nbytes: int) -> UntypedStorage:
        return bits.unpacked(code, bits.constant(self.pair, self.dtype, code.device), nbytes)


def _need_for(answer: object, dtype: torch.dtype, identity: Hashable) -> needs.Need:
    match answer:
        case "shape":
            return "shape"
        case "whole":
            return "whole"
        case (test, int() | float() as off, int() | float() as on) if callable(test):
            pair = bits.constant((off, on), dtype, HOST)
            if test(pair).tolist() != [False, True] or test(pair).dtype != torch.bool:
                raise ValueError(f"A rule's test must give False for {off} and True for {on}.")
            return CustomMask(identity, dtype, (off, on), test)
    raise ValueError(
        f'A rule\'s need is "shape", "whole" or (test, off, on), such as (lambda x: x > 0, 0, 1), '
        f"not {answer!r}."
    )
