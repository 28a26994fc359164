"""Networks that are known for their appetite for memory."""

from memfit.models.densenet import DenseNet

__all__ = ["DenseNet"]
