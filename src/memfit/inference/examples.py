"""An example call that is given as a dict: `model(**batch)`, or `model(batch)`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from memfit.errors import BudgetError
from memfit.inference.lean import LeanModule

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Reading = tuple[tuple[Any, ...], dict[str, Any]]


def accepting_a_dict(tool: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a tool that starts with `(target, args, kwargs)` and leaves no trace when it fails.

    Where the target's signature allows both readings, the other one is tried if the likelier fails.
    """
    signature = inspect.signature(tool)

    @functools.wraps(tool)
    def reading_a_dict(*given: Parameters.args, **named: Parameters.kwargs) -> Result:
        call = signature.bind(*given, **named)
        call.apply_defaults()
        target, batch, kwargs = call.args[:3]
        if not isinstance(batch, Mapping) or not isinstance(kwargs, Mapping | None):
            return tool(*given, **named)
        errors = []
        for reading in _readings(target, batch, dict(kwargs or {})):
            call.arguments["args"], call.arguments["kwargs"] = reading
            try:
                return tool(*call.args, **call.kwargs)
            except (BudgetError, torch.OutOfMemoryError):  # so the model did take the arguments
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]

    return reading_a_dict


def _readings(target: Any, batch: Mapping[Any, Any], kwargs: dict[str, Any]) -> list[Reading]:
    """Those that the target's signature allows, the likelier first."""
    whole: Reading = (batch,), kwargs
    if not all(isinstance(key, str) and key not in kwargs for key in batch):
        return [whole]
    spread: Reading = (), {**batch, **kwargs}
    signature = _signature(target)
    names_an_argument = not signature.parameters.keys().isdisjoint(batch)
    readings = [spread, whole] if names_an_argument else [whole, spread]
    return [each for each in readings if _binds(signature, each)] or readings[:1]


def _signature(target: Any) -> inspect.Signature:
    while isinstance(target, LeanModule | nn.parallel.DistributedDataParallel | nn.DataParallel):
        target = target.model if isinstance(target, LeanModule) else target.module
    try:
        return inspect.signature(target.forward if isinstance(target, nn.Module) else target)
    except (TypeError, ValueError):  # it is built in, or the tool will say that it is no function
        return inspect.signature(lambda *args, **kwargs: None)


def _binds(signature: inspect.Signature, reading: Reading) -> bool:
    try:
        signature.bind(*reading[0], **reading[1])
    except TypeError:
        return False
    return True
