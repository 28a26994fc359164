"""Deciding what to keep and what to rebuild, on plain numbers. Nothing here imports torch.

`problem` has the terms. `schedule` turns a plan into a backward pass, and `memory` adds up what it
costs, with the `transfers` to and from the host. All three are compiled, read `tables`, and are
called through `simulator`. `search` looks for the best plan, from `starts`, `cuts` and
`host_starts` and by `anneal`, which moves values and their `relatives`.
"""

from memfit.plan.problem import Code, Link, Node, Op, Plan, Problem, Value
from memfit.plan.starts import sqrt_n

__all__ = ["Code", "Link", "Node", "Op", "Plan", "Problem", "Value", "sqrt_n"]
