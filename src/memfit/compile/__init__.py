"""Budgets under `torch.compile`.

graphs/    one graph as a problem for the planner, and its plan as new graphs
calls/     finds the graphs of a call, and gives them one budget
"""
