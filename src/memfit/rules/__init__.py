"""What backward really needs of the tensors that it saves, and smaller forms that hold it."""

from memfit.rules.codec import Codec
from memfit.rules.needs import Need, exact_codec, needs_of, resized_codec, result_serves, rule_names
from memfit.rules.registered import register_rule
from memfit.rules.storage import Storage, Stored

__all__ = [
    "Codec",
    "Need",
    "Storage",
    "Stored",
    "exact_codec",
    "needs_of",
    "register_rule",
    "resized_codec",
    "result_serves",
    "rule_names",
]
