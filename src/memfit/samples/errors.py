from __future__ import annotations

from memfit.errors import MemfitError

BATCH_NORM_ADVICE = (
    "Put it in eval mode, with running statistics, or use nn.GroupNorm or nn.LayerNorm instead."
)
MIXING_ADVICE = (
    "Take it along another dimension, as nn.LayerNorm and nn.GroupNorm do, or check batch_dim. "
    "The loss must be a plain sum or mean of terms that each read one sample."
)
EARLY_ADVICE = (
    "Prepare each sample by itself, or with fixed statistics that are buffers of the model."
)
COUNT_ADVICE = (
    "Divide the sum of the losses by the count as a last step, and count inside the with block. "
    "Or divide each sample's loss by its own count."
)


class SampleError(MemfitError, ValueError):
    """The model or the loss has no per-sample gradients, or none that can be found."""


class NotComputedError(MemfitError, AttributeError):
    pass
