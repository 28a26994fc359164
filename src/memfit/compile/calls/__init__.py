"""Optimized calls that have graphs from `torch.compile` in them.

the first call of a kind    each graph runs op by op, under the eager plan, and is observed
as its backward ends        one plan is made for all its graphs, and they are compiled
later calls                 run the compiled code

entry.py      how an optimized call gets out from under Dynamo, or takes its graph over
runner.py     picks the way for each call
calls.py      a call that is observed, one that follows a plan, and the backend that both use
plain_peak.py what a share is of
splice.py     the graphs of a call and the eager ops between them, as one problem
planning.py   the plan for that, and compiling until the code keeps to it
plans.py      what a later call needs of it
"""
