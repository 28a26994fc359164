"""What backward really needs of the tensors that it saves, and smaller forms that hold it."""

from memfit.rules.codec import Codec
from memfit.rules.needs import Need, exact_codec, needs_of, resized_codec, result_serves, rule_names
from memfit.rules.registered import register_rule

__all__ = [
    "Codec",
    "Need",
    "exact_codec",
    "needs_of",
    "register_rule",
    "resized_codec",
    "result_serves",
    "rule_names",
]
