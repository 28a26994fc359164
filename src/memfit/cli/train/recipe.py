"""The options that define a run. A checkpoint stores them, and a resumed run goes on with them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from memfit.cli import options
from memfit.cli.usage import UsageError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX, OFF = "max", "off"
_MAY_CHANGE = ("epochs", "budget")
_MOST = {"epochs": 10**9, "depth": 9999, "growth_rate": 9999, "seed": 2**128, "limit": 2**63}


@dataclass(frozen=True)
class Recipe:
    model: str = "densenet"
    depth: int | None = None
    growth_rate: int | None = None
    epochs: int = 30
    batch_size: int | str = 64
    lr: float = 0.1
    seed: int = 0
    limit: int | None = None
    image_size: int | None = None
    budget: str | None = None
    precision: str = "fp32"
    processes: int = 1

    @staticmethod
    def checked(**values: Any) -> dict[str, Any]:
        """Those that were given."""
        given = {name: value for name, value in values.items() if value is not None}
        for name in given.keys() & {"batch_size", "budget", "precision"}:
            given[name] = given[name].strip().lower()
        if (size := given.get("batch_size", MAX)) != MAX:
            if not (size.isascii() and size.isdigit() and len(size) < 10 and int(size)):
                raise UsageError(f"--batch-size {size!r} is neither a number above 0 nor max.")
            given["batch_size"] = int(size)
        if not 0 < given.get("lr", 1) <= torch.finfo(torch.float32).max:
            raise UsageError(f"--lr {given['lr']} must be above 0 and fit a float32, such as 0.1.")
        for name, most in _MOST.items():
            if given.get(name, 0) > most:
                raise UsageError(f"--{name.replace('_', '-')} is too large. The most is {most}.")
        if given.get("precision", "fp32") not in PRECISIONS:
            raise UsageError(f"--precision {values['precision']!r} is none of fp32, bf16, fp16.")
        if given.get("budget", OFF) != OFF:
            options.settings(values["budget"])
        return given

    @staticmethod
    def new(given: dict[str, Any]) -> Recipe:
        recipe = Recipe(**given)
        fills_memory = recipe.batch_size == MAX and recipe.budget is None
        return replace(recipe, budget="auto") if fills_memory else recipe

    def continued(self, given: dict[str, Any], source: Path) -> Recipe:
        for name, value in given.items():
            before = getattr(self, name)
            if before == value or name in _MAY_CHANGE or (name, value) == ("batch_size", MAX):
                continue
            flag = "--nproc-per-node" if name == "processes" else f"--{name.replace('_', '-')}"
            kind = "model" if name in ("model", "depth", "growth_rate") else "run"
            raise UsageError(
                f"{source} is a checkpoint of another {kind}: it has "
                f"{f'no {flag}' if before is None else f'{flag} {before}'}, not {flag} {value}. "
                "Resume it as it was started, or give a new folder to --save."
            )
        return replace(self, **{name: given[name] for name in _MAY_CHANGE if name in given})
