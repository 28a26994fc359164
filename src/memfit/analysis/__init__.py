"""Turns a call's tape and autograd graph into a `plan.Problem`. Start at `analysis.py`."""
