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

Common ops have a closed form for a share, and any other is run again with the other samples'
gradients masked out. A share is worked out at once if that takes less memory than holding its
operands, and else when backward has freed the activations. Norms come from Gram matrices of a
layer's inputs and output gradients, or from a few samples' gradients at a time, whichever is less
work. Where the terms of a norm cancel, it is computed from the gradient itself.

For clipping, autograd gets zeros, and the weighted sum of the samples' gradients is added at the
end. A clip also brings in `counts`, which gives each sample its own divisor, and the modules whose
docstrings begin with "Under a clip", one for each route around it.
"""

from memfit.samples.api import per_sample

__all__ = ["per_sample"]
