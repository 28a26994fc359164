"""The command lines of the memory-efficient DenseNets' demos, which `memfit train` replaces.

They write `--growth_rate` for `--growth-rate`, and give a switch a value: `--efficient False`.
"""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

from memfit.cli.train.recipe import OFF
from memfit.cli.usage import UsageError

SWITCHES = "--efficient", "--fp16"
_VALUES = {"true": True, "1": True, "false": False, "0": False}


class DemoCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.token_normalize_func = lambda flag: flag.replace("_", "-")
        followers = [*args[1:], "--"]
        spelled = [
            f"{word}=true" if word in SWITCHES and follower.startswith("--") else word
            for word, follower in zip(args, followers, strict=False)
        ]
        return super().parse_args(ctx, spelled)


def budget_of(efficient: str | None, budget: str | None) -> str | None:
    if efficient is None:
        return budget
    is_on = _is_on("--efficient", efficient)
    if budget is None:
        return "min" if is_on else OFF
    if is_on == (budget.strip().lower() == OFF):
        raise UsageError(f"--efficient {efficient} contradicts --budget {budget}. Give only one.")
    return budget


def precision_of(fp16: str | None, precision: str | None) -> str | None:
    if fp16 is None:
        return precision
    is_on = _is_on("--fp16", fp16)
    if precision is None:
        return "fp16" if is_on else "fp32"
    if is_on != (precision.strip().lower() == "fp16"):
        raise UsageError(f"--fp16 {fp16} contradicts --precision {precision}. Give only one.")
    return precision


def _is_on(flag: str, value: str) -> bool:
    if (is_on := _VALUES.get(value.strip().lower())) is None:
        raise UsageError(f"{flag} {value!r} is neither True nor False.")
    return is_on
