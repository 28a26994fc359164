"""The arguments of `optimize`, checked."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from memfit.plan import Plan, Problem
from memfit.rules import rule_names
from memfit.units import parse_bytes

Budget = int | float | Literal["min", "auto"]
"""Bytes, a share of the plain peak, or a word."""
Planner = Callable[[Problem], Plan]

LEAST_BYTES = 1024
DEFAULT_SLOWDOWN, BUDGETED_SLOWDOWN = 1.1, 3.0
_EXAMPLES = 'Use a size such as "6GiB", a share such as 0.25 or "25%", "min" or "auto".'


@dataclass(frozen=True)
class Settings:
    budget: Budget | None
    max_slowdown: float
    recompute: bool
    strict: bool
    rules: tuple[str, ...] | None
    """None is all, also those that are registered later."""
    planner: Planner | None = None

    @staticmethod
    def checked(
        budget: object,
        max_slowdown: object,
        recompute: object,
        strict: object,
        rules: object,
        planner: Planner | None = None,
    ) -> Settings:
        if planner is not None and not callable(planner):
            raise TypeError(
                f"planner={planner!r} is not a function from a Problem to a Plan, such as "
                "memfit.plan.sqrt_n."
            )
        default = DEFAULT_SLOWDOWN if budget is None else BUDGETED_SLOWDOWN
        return Settings(
            None if budget is None else parse_budget(budget),
            default if max_slowdown is None else _slowdown(max_slowdown),
            _flag("recompute", recompute),
            _flag("strict", strict),
            None if rules is None else _rules(rules),
            planner,
        )


def parse_budget(given: object) -> Budget:
    if isinstance(given, bool) or not isinstance(given, str | numbers.Real):
        raise TypeError(f"budget={given!r} is not a budget. {_EXAMPLES}")
    budget = _from_text(given) if isinstance(given, str) else given
    if budget == "min":
        return "min"
    if budget == "auto":
        return "auto"
    if isinstance(budget, numbers.Integral):
        if int(budget) >= LEAST_BYTES:
            return int(budget)
        fault = f"means {budget} bytes, and the least budget is {LEAST_BYTES}"
    elif isinstance(budget, numbers.Real):
        if 0 < float(budget) <= 1:
            return float(budget)
        fault = "is read as a share of the plain peak, which must be above 0 and at most 1 (100%)"
    else:
        fault = "is neither a size nor a share"
    raise ValueError(f"budget={given!r} {fault}. {_EXAMPLES}")


def _from_text(text: str) -> object:
    text = text.strip().lower()
    if percent := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", text):
        return float(percent[1]) / 100
    size = parse_bytes(text)
    return text if size is None else size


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


def _flag(name: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise TypeError(f"{name}={given!r} must be True or False.")
    return given


def _rules(given: object) -> tuple[str, ...]:
    advice = f'The rules are {", ".join(rule_names())}; for example, rules=["conv", "relu"].'
    if not isinstance(given, Iterable):
        raise TypeError(f"rules={given!r} is not a list of names. {advice}")
    names = (given,) if isinstance(given, str) else tuple(given)
    for name in names:
        if name not in rule_names():
            raise ValueError(f"There is no rule named {name!r}. {advice}")
    return names
