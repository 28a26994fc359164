"""Per-sample gradients.

The forward pass is followed op by op, to know which sample each element belongs to. In the backward
pass, an op that adds samples up is noted with its operands, and so is whatever is then done to its
result. Since backward is linear, that gives each sample's share of a parameter's gradient.
"""

from memfit.samples.api import per_sample

__all__ = ["per_sample"]
