"""`memfit check`: whether memfit keeps its promises on the user's own device."""

from memfit.cli.check.command import check

__all__ = ["check"]
