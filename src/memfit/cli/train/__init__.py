"""`memfit train`."""

from memfit.cli.train.command import train

__all__ = ["train"]
