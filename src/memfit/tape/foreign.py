"""Running an op from outside ATen, which may write to its arguments without saying so.

Such an op usually takes a writable pointer to all that it is given, so a lost mark proves nothing.
Its inputs are therefore compared, and those that have not changed get their marks back. On an
accelerator comparing makes the host wait, so calls with a plan go by what earlier ones have found.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from memfit.device import backend_of
from memfit.tape import marks
from memfit.tape.writes import WriteGuard

Result = TypeVar("Result")
_hide_their_writes: set[str] = set()


def run_foreign(
    name: str, run: Callable[[], Result], inputs: Sequence[tuple[Tensor, bool]], has_plan: bool
) -> Result:
    """`inputs` has each ordinary tensor, and whether the tape vouches for its contents."""
    trusted, guards = [], []
    for tensor, is_vouched_for in inputs:
        is_queued = backend_of(tensor.device).is_asynchronous
        if not marks.is_marked(tensor) or (is_queued and name in _hide_their_writes):
            continue
        if is_vouched_for and not (is_queued and has_plan):
            guards.append((WriteGuard(tensor, trusts_mark=False), tensor.untyped_storage()))
        if is_vouched_for or is_queued:
            trusted.append(tensor)
    for tensor, _ in inputs:
        marks.unmark(tensor.untyped_storage())

    result = run()

    changed = [storage for guard, storage in guards if guard.is_broken()]
    if changed:
        _hide_their_writes.add(name)
    for tensor in trusted:
        if not any(tensor.untyped_storage() is storage for storage in changed):
            marks.restore_mark(tensor)
    return result
