"""Moving a generator to an earlier state, without the side effect that `set_state` has.

cuDNN's RNNs keep a dropout state of their own. They seed it again, and so draw other numbers than
in plain PyTorch, after any `set_state`, `set_offset` or `manual_seed` of CUDA's default generator.
That is flagged on the generator. Its state is an object apart, which a twin can share and set.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Generator


def rewind(generator: Generator, to: Generator) -> None:
    """Give `generator` the state of `to`, which is a `clone_state` of it from any time."""
    kind = generator.device.type
    if _offers(kind, Generator.graphsafe_get_state):
        generator.graphsafe_get_state().set_state(to.get_state())
    elif _offers(kind, Generator.get_offset) and generator.initial_seed() == to.initial_seed():
        generator.set_offset(to.get_offset())
    else:
        generator.set_state(to.get_state())


@functools.cache
def _offers(device_type: str, method: Callable[[Generator], object]) -> bool:
    try:
        method(Generator(device_type))
    except RuntimeError:
        return False
    return True
