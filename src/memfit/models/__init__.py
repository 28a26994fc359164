"""Networks that are known for their appetite for memory."""

from memfit.models.densenet import DenseNet
from memfit.models.lstm import UnrolledLSTM
from memfit.models.resnet import CifarResNet
from memfit.models.revnet import RevNet

__all__ = ["CifarResNet", "DenseNet", "RevNet", "UnrolledLSTM"]
