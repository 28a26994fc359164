"""The arguments of `optimize`, checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from memfit.budgets import (
    BUDGETED_SLOWDOWN,
    DEFAULT_SLOWDOWN,
    Budget,
    checked_flag,
    parse_budget,
    parse_memory,
)
from memfit.plan import Plan, Problem
from memfit.rules import rule_names
from memfit.runner.limits import Limit, limit_for

PlanFunction = Callable[[Problem], Plan]
USUAL_LISTENING = 0.5
"""The most that memfit's own Python counts towards a default `max_slowdown`, in plain steps."""


@dataclass(frozen=True)
class Settings:
    """Pickled models hold these fields by name."""

    budget: Budget | None
    max_slowdown: float
    recompute: bool
    strict: bool
    rules: tuple[str, ...] | None
    """None is all, also those that are registered later."""
    planner: PlanFunction | None = None
    slowdown_is_default: bool = False
    memory: int | None = None
    """For all of the step. `budget` is then the same, and a call gets what the rest leaves."""
    exact: bool = True
    offload: bool = False
    host_memory: int | None = None

    @property
    def limit(self) -> Limit:
        return limit_for(self.budget, self.memory)

    def slowdown_limit(self, problem: Problem) -> float:
        """By default a budget is not refused just because listening to small ops is dear."""
        if not (self.limit.is_given and self.slowdown_is_default and problem.plain_seconds):
            return self.max_slowdown
        listening = problem.overhead_seconds / problem.plain_seconds
        return self.max_slowdown + max(listening - USUAL_LISTENING, 0)

    def with_budget(self, budget: Budget) -> Settings:
        return replace(self, budget=budget, memory=None)

    @property
    def plans_suit_any_size(self) -> bool:
        """Whether there is no figure that a plan must keep to, and that sizes could upset."""
        return not (self.limit.has_figure or self.planner)

    @staticmethod
    def checked(
        budget: object,
        max_slowdown: object,
        recompute: object,
        strict: object,
        rules: object,
        planner: PlanFunction | None = None,
        *,
        memory: object = None,
        exact: object = True,
        offload: object = False,
        host_memory: object = None,
    ) -> Settings:
        if memory is not None and budget is not None:
            raise ValueError(
                "Give either budget, for a call and its backward pass, or memory, for all of the "
                "step with its weights and its optimizer."
            )
        whole = None if memory is None else parse_memory(memory)
        budget = budget if whole is None else whole
        if planner is not None and not callable(planner):
            raise TypeError(
                f"planner={planner!r} is not a function from a Problem to a Plan, such as "
                "memfit.plan.sqrt_n."
            )
        if host_memory is not None and offload is False:
            raise ValueError("host_memory bounds what offload=True sends, so give that too.")
        default = DEFAULT_SLOWDOWN if budget is None else BUDGETED_SLOWDOWN
        return Settings(
            None if budget is None else parse_budget(budget),
            default if max_slowdown is None else _slowdown(max_slowdown),
            checked_flag("recompute", recompute),
            checked_flag("strict", strict),
            None if rules is None else _rules(rules),
            planner,
            max_slowdown is None,
            memory=whole,
            exact=checked_flag("exact", exact),
            offload=checked_flag("offload", offload),
            host_memory=None if host_memory is None else parse_memory(host_memory, "host_memory"),
        )


def _slowdown(given: object) -> float:
    message = (
        f"max_slowdown={given!r} is not a step time over the plain one. "
        "Use a number of at least 1.0, such as 1.2 for 20 % more time."
    )
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(message)
    if math.isnan(given) or given < 1:
        raise ValueError(message)
    return float(given)


def _rules(given: object) -> tuple[str, ...]:
    advice = f'The rules are {", ".join(rule_names())}; for example, rules=["conv", "relu"].'
    if not isinstance(given, Iterable):
        raise TypeError(f"rules={given!r} is not a list of names. {advice}")
    names = (given,) if isinstance(given, str) else tuple(given)
    for name in names:
        if name not in rule_names():
            raise ValueError(f"There is no rule named {name!r}. {advice}")
    return names
