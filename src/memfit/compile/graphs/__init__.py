"""memfit's planner as a partitioner for AOTAutograd: one graph from `torch.compile` at a time.

The backend's own partitioner goes first. Its forward and backward graphs are the fastest, and say
what backward needs. memfit then chooses which of that to save, and recomputes the rest.

    graph.py      a graph from Dynamo, compiled once there is a plan for it
    nodes.py      what is known of one FX node
    kernels.py    which results are stored and which are fused away, and the memory that follows
    sizes.py      symbolic sizes as numbers
    costs.py      a kernel's seconds, and scratch inputs to measure its workspace on
    model.py      the two graphs as a `plan.Problem`
    rewrite.py    a `plan.Plan` as two new graphs
    masks.py      their stored masks, in a form that Inductor's C++ is quick with
"""
