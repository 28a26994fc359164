"""Frozen weights that live on the host.

`api` moves a model's weights there, and `tensor` is what then stands in their place. Their bytes
are in `device/host_weights.py`, and `runtime/traffic.py` fetches them ahead under a plan.
"""

from memfit.offloading.api import offload_weights

__all__ = ["offload_weights"]
