"""Plumbing that knows nothing of memfit's own concepts."""
