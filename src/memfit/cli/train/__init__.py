"""`memfit train`.

Each step seeds torch from the run's seed, the epoch, the step and the rank, so a checkpoint needs
no random state. Every start first takes a step that changes nothing. That finds faults before a
file is written, and lets DDP settle its buckets, so that a resumed run adds gradients in the same
order.
"""

from memfit.cli.train.command import train

__all__ = ["train"]
