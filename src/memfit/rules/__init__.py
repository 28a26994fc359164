"""What backward really needs of the tensors that it saves, and smaller forms that hold it.

To add a rule, for a backward formula that reads only a shape or a mask, add a row to `_TABLE` in
`needs.py`. The node `ReflectionPad2DBackward0`, which reads only the shape of `_saved_self`, is:

    ("pad", "ReflectionPad2D", 0, {"self": _shape})    # the rule, the node, its number, its slots

A slot's function takes the node and the saved tensor's layout, and returns "shape", "whole" or a
codec. `_torch.setting_of(node, "lambd")` reads a node's scalars. `_gate` serves formulas that ask
whether an element lies between two limits, and `masks.py` shows how to pack other masks. Add a case
to `tests/rules/test_rules.py`, and a row to the table in docs/training.md.

To add a codec, subclass `Codec` as a frozen dataclass, so that equal codecs compare equal, and add
a round trip to `tests/rules/test_codecs.py`.

    code_bytes    its size on the device: above zero, and below the value's or it is not used
    encode        a tensor of that size, or None for data that it can't stand for
    decode        must also accept that many zero bytes, which is what it is timed on

One that keeps enough for one backward formula has `exact = False`, and that node's rule returns it.
No replay may read what it gives back. One that keeps every bit has `exact = True`. `exact_codec` in
`needs.py` returns it if its name, listed in `_names`, is in `rules`. A value has one codec, and an
exact one wins. The planner decides where encoding pays, except that a value which must be saved is
always encoded. Sources never are.

For any other way to hold a value, subclass `Storage` and return it from `way_to_store` in
`runtime/state.py`. `tests/rules/test_storage.py` has one that keeps values outside the device.
"""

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
