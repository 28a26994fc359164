"""Follows an `ExecutionPlan`, forward and backward. It knows nothing of how plans are made.

When backward visits nodes in another order, skips some or runs twice, the call is deoptimized and
the schedule is made again from what is at hand. So it is, with a lower plan, when memory runs out.

    to                                       do
    keep a step of a followed call in Python set `runs_in_python` or `replays_in_python` for it in
                                             `native/lowering.py`; those around it stay in C++
    keep a kind of call from the follower    name the reason in `_obstacle_in` in `trace.py`
    take ops before the recorder does        write a `Plugin` (`forward.py`), as `tiling/` does
"""
