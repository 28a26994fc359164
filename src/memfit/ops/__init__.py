"""What is known of ATen's ops, said once for training, inference and per-sample gradients.

    info.py         what an op's schema and tags say: writes, views, randomness
    replayable.py   whether it repeats its bits on a device, and makes the host wait
    trust.py        on whose word a kernel from outside ATen may run again
    kinds.py        what they leave out, as sets of names: products, reshapes, lookups, ...
    cuts.py         along which dimensions an op can run part by part
    neighbors.py    which rows a convolution, a pooling, a pad or an upsampling reads
    overloads.py    the in-place and `out=` forms of an op
    settings.py     which of torch's settings an op's bits depend on
    context_snapshot.py, random_state.py    the same for Python code that runs again
    scratch.py      made-up inputs for measuring a kernel
    backward_nodes.py    which gradients read which saved tensor
    work.py         an op's arithmetic, and nominal rates that turn it into seconds
    shortcuts.py    replays that take less work than the first run

A new fact that torch can tell is a field of `OpInfo`. One that it can't is a set in `kinds.py`, or
a rule in `cuts.py`, and `tests/ops` then checks the names. What a feature does with an op, such as
a formula for per-sample gradients, stays in that feature. An op that is not listed must get the
cautious treatment, so that a missing name costs memory or time and never a wrong result.
"""

from memfit.ops.info import WRITES, OpInfo, Role, draws, op_info

__all__ = ["WRITES", "OpInfo", "Role", "draws", "op_info"]
