"""Where tiles meet the runtime, which knows them only as a `Plugin`."""

from __future__ import annotations

from torch import Tensor

from memfit.runtime.forward import ForwardHooks
from memfit.runtime.listening import Listening
from memfit.tiling.saves import DeferredSave
from memfit.tiling.tensor import Deferred
from memfit.tiling.tiler import Tiler, Tiling


class TilingPlugin:
    """For one forward pass."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self._tiler: Tiler | None = None

    def start(self, hooks: ForwardHooks, listening: Listening) -> None:
        follower = hooks.state.follower
        hooks.state.tiling = self._tiling
        self._tiler = Tiler(listening, hooks.tape, self._tiling)
        # Up to where the trace has deferred its first value, the tiler has nothing to do.
        is_known = follower and not self._tiling.discovers_from
        listening.put_in_front(self._tiler, follower.trace.first_tiled_step if is_known else 0)

    def pack(self, hooks: ForwardHooks, tensor: Tensor) -> DeferredSave | None:
        if type(tensor) is not Deferred:
            return None
        state = hooks.state
        module = None if state.follower else hooks.module_name()
        save = DeferredSave(len(state.deferred_saves), module, tensor, hooks.pack)
        state.deferred_saves.append(tensor.view_of_storage.layout)
        state.operand_guards.update(guard for guard, _ in save.guards)
        return save

    def finish(self, hooks: ForwardHooks) -> None:
        assert self._tiler
        hooks.state.tiling = self._tiler.finish()
        hooks.state.first_tiled_step = self._tiler.first_step
        hooks.state.tile_obstacles = self._tiler.obstacles()

    def close(self) -> None:
        if self._tiler:
            self._tiler.close()
        self._tiler = None


def plugin_for(tiling: Tiling | None) -> TilingPlugin | None:
    return TilingPlugin(tiling) if tiling and tiling.defers else None
