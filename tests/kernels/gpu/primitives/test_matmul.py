"""Half-precision matmuls with a float32 output, also where torch has no such GEMM."""

import pytest
import torch

pytest.importorskip("triton")
from fused_ntm_kernels.gpu.primitives import matmul


@pytest.fixture
def cublas_flags():
    flags = torch.backends.cuda.matmul
    previous_value = flags.allow_fp16_accumulation
    yield flags
    flags.allow_fp16_accumulation = previous_value


@pytest.mark.parametrize(
    ("dtype", "capability", "accumulates_in_fp16", "expected"),
    [
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
        (torch.bfloat16, (7, 5), False, False),
        (torch.bfloat16, (8, 0), True, True),
    ],
)
def test_float32_output_gemm_is_used_only_where_supported(
    dtype, capability, accumulates_in_fp16, expected, cublas_flags, monkeypatch
):
    monkeypatch.setattr(matmul, "_has_bfloat16_gemm", matmul._has_bfloat16_gemm.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", None)
    cublas_flags.allow_fp16_accumulation = accumulates_in_fp16
    assert matmul._has_float32_output_gemm(dtype, torch.device("cuda:0")) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_matmul_with_fp16_accumulation_allowed(dtype, cublas_flags):
    cublas_flags.allow_fp16_accumulation = True
    left, right, bias = [torch.randn(shape, device="cuda").to(dtype) for shape in ((5, 16), (16, 8), (8,))]
    matmul.matmul(left, right, bias, out := torch.empty(5, 8, device="cuda"))
    torch.testing.assert_close(out, torch.addmm(bias.double(), left.double(), right.double()).float())
