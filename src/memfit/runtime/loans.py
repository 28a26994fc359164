"""A saved tensor that a custom `Function` gets in backward, and that other nodes have saved too.

Such a backward may write over what it has saved, to spare an allocation. In plain PyTorch the other
nodes then read the new contents, or raise if the write has counted a version. memfit might serve
them from a copy or a replay instead. So once the node has run, it looks at what the node has done.
"""

from __future__ import annotations

import torch
from torch import Tensor, UntypedStorage

from memfit import _torch
from memfit.layout import flat
from memfit.runtime.handles import Handle, SavedTensor
from memfit.tape.writes import WriteGuard


class Loan:
    def __init__(
        self,
        storage: UntypedStorage,
        handles: list[Handle],
        others: list[SavedTensor],
        is_shared: bool,
    ) -> None:
        """`handles` are the node's. `is_shared` says that the others will get this storage."""
        self._storage, self._others = storage, others
        self._guard = None if is_shared else WriteGuard(flat(storage, torch.uint8))
        self._lent: list[tuple[SavedTensor, Tensor, int]] = []
        for handle in handles:
            if handle.tensor is None:
                tensor = handle.saved.layout.view(storage, handle.saved.offset)
                handle.tensor, handle.if_rebound = tensor, False
                self._lent.append((handle.saved, tensor, _torch.version_of(tensor)))

    def end(self) -> None:
        for saved, _, _ in self._lent:
            if handle := saved.handle():  # the graph is retained
                handle.tensor = None
        if any(_torch.version_of(tensor) != version for _, tensor, version in self._lent):
            for saved in self._others:
                saved.version -= 1  # which is what its check for writes goes by
        elif self._guard and self._guard.is_broken():
            for saved in self._others:
                if (handle := saved.handle()) and handle.override() is None:
                    handle.tensor = saved.layout.view(self._storage, saved.offset)
                    handle.if_rebound = False
