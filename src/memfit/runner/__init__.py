"""Takes each optimized call through recording, analysis and planning.

runner.py       the way of one call
planning/       the cache of plans, and choosing a plan under the user's limit
whole_step.py   what the loop holds beside the call, counted by census.py
refusal.py      the `BudgetError`, with the parts that breakdown.py finds
"""
