"""Follows an `ExecutionPlan`, forward and backward. It knows nothing of how plans are made."""
