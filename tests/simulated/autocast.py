"""Autocast: products and convolutions in low precision, layer norm in full, all else as it is."""

import torch

LOW_PRECISION = ("linear", "conv2d", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention")
FULL_PRECISION = ("layer_norm",)

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
# A library's kernels last only as long as it does.
_all_ops = torch.library.Library("_", "IMPL", "AutocastPrivateUse1")
_aten = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")


def register():
    _all_ops.fallback(torch.library.fallthrough_kernel)
    for name in LOW_PRECISION:
        _aten.impl(name, _casting(name))
    for name in FULL_PRECISION:
        _aten.impl(name, _casting(name, torch.float32))


def _casting(name, dtype=None):
    def cast(arg):
        is_float = isinstance(arg, torch.Tensor) and arg.is_floating_point()
        return arg.to(dtype or torch.get_autocast_dtype("sim")) if is_float else arg

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(_KEY):
            return getattr(torch.ops.aten, name)(*map(cast, args), **kwargs)

    return kernel
