"""Turns a call's tape and autograd graph into a `plan.Problem`. Runs for new kinds of call only."""
