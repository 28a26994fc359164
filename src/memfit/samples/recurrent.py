"""Gives the first state of an RNN on packed sequences its owners.

Run in reverse, a short sequence joins late. Its row of that state then goes through the weights
beside the other samples' rows, before it has met an input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from memfit import _torch

_RNNS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


class OwnedFirstState(TorchFunctionMode):
    @_torch.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RNNS and len(args) > 2 and _are_batch_sizes(args[1]):
            data, batch_sizes, state, *rest = args
            # Filling nothing keeps the values, and makes each row depend on its sequence.
            nowhere = data.detach()[: int(batch_sizes[0]), :1].real < -torch.inf
            state = _torch.map_tensors(lambda part: part.masked_fill(nowhere, 0), state)
            args = data, batch_sizes, state, *rest
        return func(*args, **kwargs or {})


def _are_batch_sizes(argument: object) -> bool:
    """Without packing, the state comes in their place."""
    return isinstance(argument, Tensor) and argument.dtype == torch.int64
