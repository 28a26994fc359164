"""The names that `memfit.models` has on the command line."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from torch import nn

from memfit import models
from memfit.cli.usage import UsageError

EXAMPLES = ["densenet-bc-100", "densenet-40", "cifar-resnet-110", "revnet-110", "unrolled-lstm"]
# Any other digits right after "densenet" or "resnet" are torchvision's.
_NAMES = {
    "densenet-bc": r"densenet(?:-bc(?:-?(\d{1,4}))?)?",
    "densenet": r"densenet-(\d{1,4})",
    "resnet": r"cifar-?resnet(?:-?(\d{1,4}))?|resnet(?:-?(20|32|44|56|110|164))?",
    "revnet": r"revnet(?:-?(\d{1,4}))?",
    "lstm": r"(?:unrolled-?)?lstm",
}


class Name(NamedTuple):
    family: str
    depth: int | None
    growth_rate: int | None = None

    @property
    def usual_shape(self) -> tuple[int, ...]:
        return (32, 64, 256) if self.family == "lstm" else (16, 3, 32, 32)

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        """For batches of this shape."""
        options = {"depth": self.depth, "growth_rate": self.growth_rate}
        try:
            return self._build({k: v for k, v in options.items() if v is not None}, shape, classes)
        except ValueError as error:
            raise UsageError(str(error)) from error

    def _build(self, options: dict[str, Any], shape: tuple[int, ...], classes: int) -> nn.Module:
        if self.family == "lstm":
            width = shape[-1] * (shape[1] if len(shape) == 4 else 1)
            return models.UnrolledLSTM(width, 256, options.get("depth", 2), num_classes=classes)
        if self.family == "densenet":
            options |= {"bottleneck": False, "compression": 1.0}
        kinds = {"resnet": models.CifarResNet, "revnet": models.RevNet}
        model: nn.Module = kinds.get(self.family, models.DenseNet)(
            **options, num_classes=classes, in_channels=shape[1]
        )
        return model


def parse(text: str) -> Name | None:
    for family, pattern in _NAMES.items():
        if match := re.fullmatch(pattern, text.lower().replace("_", "-")):
            return Name(family, next((int(digits) for digits in match.groups() if digits), None))
    return None
