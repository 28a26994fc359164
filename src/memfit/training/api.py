"""`optimize`, `restore` and `report`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from memfit._torch import probes
from memfit.device import HOST, allocator
from memfit.device.link import release_unused_host_memory
from memfit.errors import MemfitError
from memfit.optimizers import discovery, restore_step
from memfit.plan.search import warm_up
from memfit.reports import Report
from memfit.runner.settings import PlanFunction, Settings
from memfit.runtime.native.extension import extension
from memfit.tape import marks
from memfit.training import wrappers

Target = TypeVar("Target", bound=Callable[..., Any])
Restored = TypeVar("Restored", bound=Callable[..., Any] | Optimizer)


@overload
def optimize(
    target: Target,
    *,
    budget: int | float | str | None = None,
    memory: int | str | None = None,
    max_slowdown: float | None = None,
    recompute: bool = True,
    strict: bool = True,
    rules: Iterable[str] | None = None,
    planner: PlanFunction | None = None,
    exact: bool = True,
    offload: bool = False,
    host_memory: int | str | None = None,
) -> Target: ...


@overload
def optimize(
    target: None = None,
    *,
    budget: int | float | str | None = None,
    memory: int | str | None = None,
    max_slowdown: float | None = None,
    recompute: bool = True,
    strict: bool = True,
    rules: Iterable[str] | None = None,
    planner: PlanFunction | None = None,
    exact: bool = True,
    offload: bool = False,
    host_memory: int | str | None = None,
) -> Callable[[Target], Target]: ...


def optimize(
    target: Any = None,
    *,
    budget: int | float | str | None = None,
    memory: int | str | None = None,
    max_slowdown: float | None = None,
    recompute: bool = True,
    strict: bool = True,
    rules: Iterable[str] | None = None,
    planner: PlanFunction | None = None,
    exact: bool = True,
    offload: bool = False,
    host_memory: int | str | None = None,
) -> Any:
    """Make each call of `target` and its backward pass fit a budget, with the same numbers.

    Args:
        target: A module, which is changed in place and returned, or any other callable, for which
            a wrapper is returned. Without one, the result is a decorator.
        budget: The most that a call and its backward pass may allocate: bytes, a size such as
            "6GiB", a share of the plain peak such as 0.25 or "25%", "min", or "auto" for what is
            free. Without one, memory is made as small as `max_slowdown` allows.
        memory: In place of a budget, a size for all that torch holds on the model's device at any
            moment of the loop: also weights, inputs, gradients and the optimizer's memory.
        max_slowdown: Step time over the plain one. By default 1.1, or 3 with a budget.
        recompute: False replays nothing, and only stops saving what backward does not need.
        strict: False warns and uses the smallest plan where none fits, instead of raising
            `BudgetError`.
        rules: The names of the saving rules to use. By default, all.
        planner: In place of the search, a function from `memfit.plan.Problem` to
            `memfit.plan.Plan`, such as `memfit.plan.sqrt_n`.
        exact: False also lets wide matrix products run in tiles, so that logits, wide MLPs and
            attention scores are never stored whole. Results then differ by rounding.
        offload: True lets a plan send saved tensors to the host's memory, where that is faster
            than recomputing them or nothing else fits. On the CPU it changes nothing.
        host_memory: The most that memfit may then hold there, offloaded weights and optimizer
            states included. By default those, and half of what is free.
    """
    settings = Settings.checked(
        budget,
        max_slowdown,
        recompute,
        strict,
        rules,
        planner,
        memory=memory,
        exact=exact,
        offload=offload,
        host_memory=host_memory,
    )

    def apply(target: Any) -> Any:
        check_target(target, "optimize")
        if isinstance(target, torch.jit.ScriptModule):
            raise TypeError("A TorchScript module can't be optimized. Pass the eager module.")
        probes.check_tensors()
        marks.prepare(HOST)
        warm_up()
        extension()
        if isinstance(target, nn.Module):
            wrappers.wrap_module(target, settings)
            return target
        return wrappers.wrap_function(target, settings)

    return apply if target is None else apply(target)


def restore(target: Restored) -> Restored:
    """Undo `optimize` or `optimize_step`. Returns the module, optimizer or plain function."""
    if isinstance(target, Optimizer):
        restore_step(target)
        release_unused_host_memory()
        return target
    check_target(target, "restore")
    allocator.release(runner := wrappers.runner_of(target))
    marks.stop_watching_all()
    discovery.release(runner and runner.whole_step)
    if runner:
        runner.whole_step.residents.change_to(())
    release_unused_host_memory()
    if isinstance(target, nn.Module):
        wrappers.unwrap_module(target)
        return target
    original: Any = wrappers.unwrap_function(target)
    return original  # type: ignore[no-any-return]


def report(target: Callable[..., Any]) -> Report:
    """The plan of the last call of an optimized module or function."""
    check_target(target, "report")
    if own := getattr(target, "__memfit_report__", None):
        return own()  # type: ignore[no-any-return]
    runner = wrappers.runner_of(target)
    if runner is None:
        name = getattr(target, "__name__", type(target).__name__)
        raise NotOptimizedError(f"{name} is not optimized. Pass what memfit.optimize returned.")
    return runner.report()


class NotOptimizedError(MemfitError, ValueError):
    pass


def check_target(target: object, verb: str) -> None:
    if isinstance(target, Optimizer) and verb == "optimize":
        raise TypeError(
            "memfit.optimize takes a model. For an optimizer, call memfit.optimize_step."
        )
    if isinstance(target, type) or not callable(target):
        given = f"the class {target.__name__}" if isinstance(target, type) else f"{target!r:.60}"
        raise TypeError(
            f"memfit.{verb} takes a module or a function, not {given}. "
            f"Pass the model itself first, as in memfit.{verb}(model, ...)."
        )
