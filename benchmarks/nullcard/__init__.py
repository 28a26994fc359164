"""The null card: a CUDA runtime that launches nothing, on which torch's real CUDA code runs.

    PYTHONPATH=benchmarks python -m nullcard ARGS...      # as `python ARGS...`, on the card

It needs Linux, g++ and torch's build for CUDA 13, and no GPU. It shows bytes, launches, waits and
modelled times, for models of any size, in next to no RAM.

It computes no values. What is read from the device is zeros, and every test of tensors is true. So
`nn.init.trunc_normal_` never ends on it: make such models on the CPU. cuDNN's workspaces are all
empty, and races between streams don't show.

The card has 24 GiB, 150 TFLOP/s in half precision and a third of that in single, 900 GB/s of memory
bandwidth, 25 GB/s to the host, and compute capability 8. The variables NULLCARD_GIB, _TFLOPS,
_GBPS, _LINK_GBPS and _ARCH change those. Ops take their time once this package has been imported.
"""

from nullcard.launch import IS_ACTIVE, restart_on_the_card
from nullcard.readings import Reading, measure
from nullcard.runtime import card, count

__all__ = ["IS_ACTIVE", "Reading", "card", "count", "measure", "restart_on_the_card"]
