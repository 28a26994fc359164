"""Inference in less memory than `no_grad` takes.

`LeanModule` keeps a `Case` for each kind of call (`cases.py`), which is made in these steps:

    capture, specialize        export the model, and put the sizes in: a `Program`
    slices, bands              find how each op can run on part of the batch, or of the rows
    order, search              choose the order of branches, and the segments that run part by part
    lowering                   add in-place ops (`aliasing`) and reuse (`buffers`): a `Routine`
    dry_run                    measure it, so that `scheduler` can search again with true costs
"""

from memfit.inference.api import optimize_inference

__all__ = ["optimize_inference"]
