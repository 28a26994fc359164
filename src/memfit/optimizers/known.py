"""The optimizers whose source shows whether they update each parameter by itself.

Nothing in an optimizer's interface says so. LAMB with a global gradient norm looks just like Adam,
and Prodigy's shared rate starts to move only on real gradients. So this is a list, and any other
optimizer is stepped whole unless its user passes `per_parameter=True`.

Classes go by package and name, so that no library is imported just to look. Before you add one,
read its `step` for sums over parameters, for a parameter's place, and for random numbers.
"""

from __future__ import annotations

import inspect

import torch
from torch.optim import Optimizer

from memfit._torch import optim_hooks

_PER_PARAMETER = {
    "torch.optim": (
        "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD "
        "SparseAdam"
    ),
    "transformers.optimization": "Adafactor",
    "bitsandbytes.optim": (
        "Adagrad Adagrad8bit Adagrad32bit RMSprop RMSprop8bit RMSprop32bit SGD SGD8bit SGD32bit "
        "LAMB LAMB8bit LAMB32bit LARS LARS8bit LARS32bit Adam Adam8bit Adam32bit PagedAdam "
        "PagedAdam8bit PagedAdam32bit AdamW AdamW8bit AdamW32bit PagedAdamW PagedAdamW8bit "
        "PagedAdamW32bit AdEMAMix AdEMAMix8bit AdEMAMix32bit PagedAdEMAMix PagedAdEMAMix8bit "
        "PagedAdEMAMix32bit Lion Lion8bit Lion32bit PagedLion PagedLion8bit PagedLion32bit"
    ),
    "torchao.optim": ("Adam4bit Adam8bit AdamFp8 AdamW4bit AdamW8bit AdamWFp8 _AdamW"),
    "timm.optim": (
        "AdaBelief Adafactor AdafactorBigVision AdamP AdamWLegacy Adan Adopt Lamb Lars Lion "
        "MADGRAD Mars Muon NAdamW RMSpropTF SGDP SGDW"
    ),
}
_GOES_BY_PLACE = "bitsandbytes.optim"
"""It keeps a parameter's own settings under its group's index and its position there."""
_HARMLESS_TO_OVERRIDE = ("__init__", "__repr__", "state_dict", "load_state_dict", "zero_grad")


def is_per_parameter(optimizer: Optimizer) -> bool:
    return _package_that_lists(optimizer) is not None and coupling_of(optimizer) is None


def ignores_places(optimizer: Optimizer) -> bool:
    """Whether it is known to update a parameter alike wherever that stands in the groups."""
    return _package_that_lists(optimizer) not in (None, _GOES_BY_PLACE)


def coupling_of(optimizer: Optimizer) -> str | None:
    """What is known to make one parameter's update depend on the others."""
    if _inherits(optimizer, "torch.optim", "LBFGS"):
        return "L-BFGS searches along one direction for all weights"
    if _inherits(optimizer, "prodigyopt", "Prodigy"):
        return "it estimates one rate from all gradients"
    if _inherits(optimizer, "timm.optim", "Lamb"):
        if optimizer.defaults.get("max_grad_norm") is not None:
            return "it clips by the global gradient norm, unless max_grad_norm=None"
        for group in optimizer.param_groups:
            if len({p.dtype is torch.float16 for p in group["params"]}) > 1:
                return "one float16 parameter changes how it rounds for the whole group"
    return None


def rounds_at_random(optimizer: Optimizer) -> bool:
    """As torchao's can."""
    if not getattr(optimizer, "bf16_stochastic_round", False):
        return False
    groups = optimizer.param_groups
    return any(p.dtype is torch.bfloat16 for group in groups for p in group["params"])


def _package_that_lists(optimizer: Optimizer) -> str | None:
    """A subclass counts only if it leaves the update as it is."""
    subclasses: list[type] = []
    for kind in type(optimizer).__mro__:
        for package, names in _PER_PARAMETER.items():
            if _is_in(kind, package) and kind.__name__ in names.split():
                return None if any(_overrides(each, kind) for each in subclasses) else package
        subclasses.append(kind)
    return None


def _overrides(subclass: type, listed: type[Optimizer]) -> bool:
    for name, value in vars(subclass).items():
        if name in _HARMLESS_TO_OVERRIDE or not inspect.isroutine(getattr(listed, name, None)):
            continue
        # torch gives a subclass a `step` of its own, which only runs hooks around the inherited.
        is_inherited = name == "step" and (
            optim_hooks.without_hooks(value) is optim_hooks.without_hooks(listed.step)
        )
        if not is_inherited:
            return True
    return False


def _inherits(optimizer: Optimizer, package: str, name: str) -> bool:
    return any(_is_in(kind, package) and kind.__name__ == name for kind in type(optimizer).__mro__)


def _is_in(kind: type, package: str) -> bool:
    return f"{kind.__module__}.".startswith(f"{package}.")
