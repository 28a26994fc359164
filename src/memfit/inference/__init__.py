"""Inference in less memory than `no_grad` takes."""

from memfit.inference.api import optimize_inference

__all__ = ["optimize_inference"]
