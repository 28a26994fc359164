"""Keeping an optimizer's state away from the parameters' device between updates.

`optimizer.state` always holds real tensors with the current values, so `state_dict` needs no help,
and neither an error nor an interrupt can lose any. They are in the pinned pool, or in mapped files:

    side stream    fetch 1 ── fetch 2 ─────────────── fetch 3 ───────────────
    current                   update 1, write back    update 2, write back

The CPU updates the mapped tensors where they lie.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from memfit import _torch
from memfit.device import HOST, backend_of
from memfit.device.link import has_link, link_of
from memfit.device.pinned import HostMemoryError
from memfit.device.transfers import Fetcher
from memfit.layout import Layout
from memfit.optimizers.mapped_files import MappedFiles
from memfit.optimizers.partial_step import parameters_of
from memfit.utils.nested import tensors_in
from memfit.utils.paths import UnwritableError

State = MutableMapping[Any, Any]
FILES = 8
"""For each copy of the parameters that the state amounts to."""


class Offload:
    def __init__(self, optimizer: Optimizer, folder: Path | None) -> None:
        self._trained_bytes = sum(p.nbytes for p in parameters_of(optimizer) if p.requires_grad)
        self._files = MappedFiles(folder, self._trained_bytes // FILES) if folder else None
        self._pooled_bytes = 0
        self._away: dict[int, dict[int, Tensor]] = {}
        """For each parameter, the tensors of its state that were moved. Both go by id."""
        self._fetcher = Fetcher()
        self._failure: OSError | None = None
        self._host_is_full = False
        self._loading: dict[int, dict[Any, Tensor]] = {}

    def applies_to(self, device: torch.device) -> bool:
        return self._files is not None or not backend_of(device).is_host

    def is_away(self, parameter: Tensor, tensor: Tensor) -> bool:
        return id(tensor) in self._away.get(id(parameter), ())

    def around(
        self,
        state: State,
        parameters: Sequence[Tensor],
        following: Sequence[Tensor],
        update: Callable[[], object],
    ) -> None:
        """Run `update` with the state of these parameters at hand."""
        homes: dict[int, tuple[Tensor, Tensor]] = {}
        try:
            for parameter in parameters:
                self._bring(state, parameter, homes)
            self._fetcher.discard()
            for parameter in following:
                self._fetch_ahead(parameter)
            update()
        finally:
            for parameter in parameters:
                self._put_away(state, parameter, homes)

    def _fetch_ahead(self, parameter: Tensor) -> None:
        for tensor in self._away.get(id(parameter), {}).values():
            if tensor.device != parameter.device:
                self._fetcher.start(tensor, parameter.device)
            elif self._files:
                self._files.read_ahead(tensor)

    def _bring(self, state: State, parameter: Tensor, homes: dict[int, Any]) -> None:
        def fetched(tensor: Tensor) -> Tensor:
            if tensor.device == parameter.device or not self.is_away(parameter, tensor):
                return tensor
            copy = self._fetcher.take(tensor, parameter.device)
            homes[id(copy)] = copy, tensor
            return copy

        replace_tensors(state.get(parameter), fetched)

    def _put_away(self, state: State, parameter: Tensor, homes: dict[int, Any]) -> None:
        away: dict[int, Tensor] = {}

        def moved(tensor: Tensor) -> Tensor:
            if self.is_away(parameter, tensor):
                home = tensor
            elif id(tensor) in homes and _has_form_of(tensor, home := homes[id(tensor)][1]):
                self._fetcher.write_back(tensor, home)
            elif can_move(tensor, parameter) and (new := self._new_home(tensor)) is not None:
                self._fetcher.write_back(tensor, home := new)
            else:
                return tensor
            away[id(home)] = home
            return home

        if self.applies_to(parameter.device):
            # Each tensor is on record as moved before the state has it, in case of an interrupt.
            away |= (earlier := self._away.get(id(parameter), {}))
            self._away[id(parameter)] = away
            replace_tensors(state.get(parameter), moved)
            for key in earlier.keys() - set(map(id, tensors_in(state.get(parameter)))):
                del away[key]
            for tensor in away.values() if self._files else ():
                self._files.evict(tensor)  # type: ignore[union-attr]

    def _new_home(self, tensor: Tensor) -> Tensor | None:
        if self._files is None:
            return self._in_the_pool(Layout.of(tensor))
        try:
            return None if self._failure else self._files.empty(Layout.of(tensor))
        except OSError as error:
            self._failure = error.with_traceback(None)
            return None

    def _in_the_pool(self, layout: Layout) -> Tensor | None:
        on_host = layout._replace(device=HOST)
        if not has_link(layout.device):
            return on_host.view(torch.UntypedStorage(layout.nbytes))
        # Most states are some number of copies of the parameters. Expect the rest of this copy.
        coming = self._trained_bytes - self._pooled_bytes % max(self._trained_bytes, 1)
        if (block := link_of(layout.device).take(layout.nbytes, coming, lasts=True)) is None:
            self._host_is_full = True
            return None
        self._pooled_bytes += layout.nbytes
        return on_host.view(block.storage)

    def put_all_away(self, optimizer: Optimizer) -> None:
        for parameter in parameters_of(optimizer):
            self._put_away(optimizer.state, parameter, {})
        self.wait()

    def bring_all_back(self, optimizer: Optimizer) -> None:
        self.wait()
        for parameter in parameters_of(optimizer):
            self._bring_back(optimizer.state, parameter)

    def _bring_back(self, state: State, parameter: Tensor) -> None:
        def back(tensor: Tensor) -> Tensor:
            is_away = self.is_away(parameter, tensor)
            return tensor.to(parameter.device, copy=True) if is_away else tensor

        replace_tensors(state.get(parameter), back)
        self._away.pop(id(parameter), None)

    def wait(self, *_: object) -> None:
        """Until the host's tensors have what was written back."""
        self._fetcher.finish()

    def raise_if_full(self, what_is_done: str) -> None:
        failure, self._failure = self._failure, None
        is_full, self._host_is_full = self._host_is_full, False
        if is_full:
            raise HostMemoryError(
                f"The host has no room for the optimizer's state. {what_is_done} Nothing is lost: "
                "what did not fit stays on the device. Free some of the host's memory and go on, "
                "or call memfit.optimize_step again with a folder as offload."
            )
        if failure and self._files:
            raise UnwritableError(
                f"The optimizer's state can't be written to {str(self._files.folder)!r} "
                f"({failure.strerror or failure}). {what_is_done} Nothing is lost: what did not "
                "fit stays in memory. Make room there and go on, or call memfit.optimize_step "
                "again with another folder."
            ) from failure

    # torch would load all of a state dict onto the device. So it gets empty stand-ins to cast.

    def before_loading(self, optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
        self.wait()
        keys = [key for group in loaded["param_groups"] for key in group["params"]]
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        state, self._loading = dict(loaded["state"]), {}
        for key, parameter in zip(keys, parameters, strict=False):
            if isinstance(entry := state.get(key), dict) and parameter.device != HOST:
                self._loading[id(parameter)] = large = {
                    name: value
                    for name, value in entry.items()
                    if type(value) is Tensor and value.dim() and value.shape == parameter.shape
                }
                state[key] = entry | {name: value.new_empty(0) for name, value in large.items()}
        return loaded | {"state": state}

    def after_loading(self, optimizer: Optimizer) -> None:
        for parameter in parameters_of(optimizer):
            for name, value in self._loading.pop(id(parameter), {}).items():
                entry = optimizer.state[parameter]
                entry[name] = value.to(entry[name], copy=True)
            self._put_away(optimizer.state, parameter, {})
        self.wait()
        self.raise_if_full("The state is loaded.")


def replace_tensors(entry: object, replace: Callable[[Tensor], Tensor]) -> None:
    """In one parameter's state. A tensor that stands there twice is replaced once."""
    if not isinstance(entry, dict):
        return
    replaced: dict[int, tuple[Tensor, Tensor]] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in replaced:
            replaced[id(tensor)] = tensor, replace(tensor)
        return replaced[id(tensor)][1]

    for name, value in entry.items():
        if isinstance(value, Tensor):
            entry[name] = once(value)
        elif any(True for _ in tensors_in(value)):
            entry[name] = _torch.map_tensors(once, value)


def _has_form_of(tensor: Tensor, home: Tensor) -> bool:
    return Layout.of(tensor)[:3] == Layout.of(home)[:3]


def can_move(tensor: Tensor, parameter: Tensor) -> bool:
    """Counts stay, and so does a tensor that shares its memory, since a copy would not."""
    if type(tensor) is not Tensor or not _torch.is_ordinary(tensor) or tensor.requires_grad:
        return False
    storage, layout = tensor.untyped_storage(), Layout.of(tensor)
    is_whole = layout.is_dense and layout.nbytes == storage.nbytes() and not any(layout[4:])
    is_alone = _torch.tensor_count(storage) == 1
    return tensor.device == parameter.device and tensor.numel() > 1 and is_whole and is_alone
