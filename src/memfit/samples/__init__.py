"""Per-sample gradients.

The forward pass is followed op by op, to know which sample each element belongs to. In the backward
pass, an op that adds samples up is noted with its operands, and so is whatever is then done to its
result. Since backward is linear, that gives each sample's *share* of a parameter's gradient.

    mode                       the dispatch mode of one `with` block
    forward, marking, flow     the owners of each tensor, or how it mixes samples
    guesses, evidence          whether a tensor that has the batch's size holds samples
    parameter_edges            where in autograd's graph samples meet a parameter
    backward, shares, layers   the shares, from there down to the parameter
    collector, measures        gradients, norms and moments from the shares
"""

from memfit.samples.api import per_sample

__all__ = ["per_sample"]
