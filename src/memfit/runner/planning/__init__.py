"""Turns an analysis and the user's settings into an `ExecutionPlan`, and caches those."""
