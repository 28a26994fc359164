"""Contexts that each set one of torch's switches, by its public name."""

from contextlib import contextmanager
from functools import partial

import torch
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def called(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def assigned(owner, name, value):
    return called(partial(setattr, owner, name), value, getattr(owner, name))


def fp32_precision(owner, value):
    return called(partial(setattr, owner, "fp32_precision"), value, "none")


@contextmanager
def matmul_precision(value):
    with (
        fp32_precision(backends.cuda.matmul, "none"),
        fp32_precision(backends.mkldnn.matmul, "none"),
        called(torch.set_float32_matmul_precision, value, "highest"),
    ):
        yield


SWITCHED = {
    "mkldnn": lambda: assigned(backends.mkldnn, "enabled", False),
    "mkldnn deterministic": lambda: assigned(backends.mkldnn, "deterministic", True),
    "nnpack": lambda: backends.nnpack.flags(enabled=False),
    "cudnn benchmark": lambda: assigned(backends.cudnn, "benchmark", True),
    "cudnn tf32": lambda: assigned(backends.cudnn, "allow_tf32", False),
    "generic precision": lambda: fp32_precision(backends, "bf16"),
    "rnn precision": lambda: fp32_precision(backends.mkldnn.rnn, "bf16"),
    "matmul precision": lambda: matmul_precision("medium"),
    "fp16 accumulation": lambda: assigned(backends.cuda.matmul, "allow_fp16_accumulation", True),
    "bf16 reduction": lambda: assigned(
        backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False
    ),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "attention priority": lambda: sdpa_kernel(
        [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True
    ),
    "attention reduction": lambda: called(
        backends.cuda.allow_fp16_bf16_reduction_math_sdp, True, False
    ),
    "fast path": lambda: called(backends.mha.set_fastpath_enabled, False, True),
    "deterministic": lambda: called(torch._C._set_deterministic_algorithms, True, False),
    "threads": lambda: called(torch.set_num_threads, 2, 1),
    "default dtype": lambda: called(torch.set_default_dtype, torch.float64, torch.float32),
    "flush denormal": lambda: called(torch.set_flush_denormal, True, False),
    "autocast": lambda: torch.autocast("cpu"),
}
