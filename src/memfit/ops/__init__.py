"""What is known of ATen's ops, said once for training, inference and per-sample gradients."""

from memfit.ops.info import WRITES, OpInfo, Role, draws, op_info

__all__ = ["WRITES", "OpInfo", "Role", "draws", "op_info"]
