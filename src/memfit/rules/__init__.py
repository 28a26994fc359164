"""What backward really needs of the tensors that it saves, and smaller forms that hold it."""

from memfit.rules.codec import Codec
from memfit.rules.needs import RULE_NAMES, Need, exact_codec, needs_of

__all__ = ["RULE_NAMES", "Codec", "Need", "exact_codec", "needs_of"]
