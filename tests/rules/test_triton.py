"""The CUDA codecs, without a GPU: run by Triton's interpreter, and compiled for two targets."""

import os
import subprocess
import sys

import pytest
import torch

from memfit.rules import bits

triton = pytest.importorskip("triton")


def test_the_kernels_match_torchs_ops_under_the_interpreter():
    program = (
        "import torch; from memfit.rules.bits import triton_works;"
        "dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8;"
        "print([dtype for dtype in dtypes if not triton_works(torch.device('cpu'), dtype)])"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    failing = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert failing.strip() == "[]"


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("kind", "integer"), [("fp32", "i32"), ("bf16", "i16"), ("u8", "u8")])
def test_the_kernels_compile(capability, kind, integer):
    from triton.backends.compiler import GPUTarget

    from memfit.rules import triton_bits as kernels

    def compiled(kernel, types, **constants):
        constants["BYTES"] = kernels.BYTES_PER_PROGRAM
        signature = dict(
            zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True)
        )
        source = triton.compiler.ASTSource(kernel, signature, constants)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]

    for has_high, nan_passes in [(True, True), (False, True), (False, False)]:
        types = [f"*{kind}", "*fp32", "*u8", "i64"]
        assert compiled(kernels.pack_kernel, types, HAS_HIGH=has_high, NAN_PASSES=nan_passes)
    assert compiled(kernels.unpack_kernel, ["*u8", f"*{integer}", f"*{integer}", "i64"])


@pytest.mark.parametrize("fault", [lambda data, test, out: out.zero_(), lambda *_: 1 / 0])
def test_kernels_that_are_wrong_or_fail_are_not_used(monkeypatch, fault):
    monkeypatch.setattr(bits, "unpack_with_triton", bits.unpack_with_torch)
    monkeypatch.setattr(bits, "pack_with_triton", bits.pack_with_torch)
    assert bits.triton_works.__wrapped__(torch.device("cpu"), torch.float32)
    monkeypatch.setattr(bits, "pack_with_triton", fault)
    assert not bits.triton_works.__wrapped__(torch.device("cpu"), torch.float32)
