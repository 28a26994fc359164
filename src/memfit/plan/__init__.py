"""Deciding what to keep and what to rebuild, on plain numbers. Nothing here imports torch."""

from memfit.plan.problem import Code, Node, Op, Plan, Problem, Value
from memfit.plan.starts import sqrt_n

__all__ = ["Code", "Node", "Op", "Plan", "Problem", "Value", "sqrt_n"]
