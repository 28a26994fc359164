"""Labelled images from disk, for `memfit train`.

torchvision's readers refuse CIFAR and SVHN files whose checksums they don't know, can't read
gzipped IDX files in place, and take hidden folders for classes. So none is used.
"""

from memfit.datasets.splits import DataError, Dataset, Split
from memfit.datasets.survey import read

__all__ = ["DataError", "Dataset", "Split", "read"]
