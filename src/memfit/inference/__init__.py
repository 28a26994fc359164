"""Inference in less memory than `no_grad` takes.

`LeanModule` keeps a `Case` for each kind of call (`cases.py`), which is made in these steps:

    capture, specialize        export the model, and put the sizes in: a `Program`
    slices, bands              find how each op can run on part of the batch, or of the rows
    order, search              choose the order of branches, and the segments that run part by part
    lowering                   add in-place ops (`aliasing`) and reuse (`buffers`): a `Routine`
    dry_run                    measure it, so that `scheduler` can search again with true costs

It exports a copy of the model that shares its tensors, with a symbolic batch size, and again where
export's guards don't hold. The graph is not functionalized, since that would copy what the model
writes in place. Attributes that the forward pass sets become inputs and outputs of the graph.
`guard` compares the Python state that the trace has read before each call, and `hooks` decides
which hooks stay outside the graph.

`ops/cuts.py` says along which dimensions an op can run part by part, and one with no rule there
runs whole. A *segment* is a run of ops that are all cut the same way, so that the tensors between
them never exist whole. A band overlaps its neighbours by the rows that padding would spoil.

The search is a shortest path over at most about a hundred boundaries. Its seconds come from nominal
rates, so schedules repeat. Workspaces are guessed, and then measured in a dry run of one part of
each size. No schedule is used whose dry run is over the budget. The smallest is tried first, so the
guesses are corrected before they can do harm.

An op may overwrite its operand only if that storage is proven dead. Any op that might return its
operand, by its schema or by being composite, joins their values in one group, and a group must be
dead as a whole.
"""

from memfit.inference.api import optimize_inference

__all__ = ["optimize_inference"]
