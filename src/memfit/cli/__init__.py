"""The `memfit` command."""

from memfit.cli.app import main

__all__ = ["main"]
