"""Deciding what to keep and what to rebuild, on plain numbers. Nothing here imports torch."""

from memfit.plan.problem import Code, Node, Op, Plan, Problem, Value

__all__ = ["Code", "Node", "Op", "Plan", "Problem", "Value"]
