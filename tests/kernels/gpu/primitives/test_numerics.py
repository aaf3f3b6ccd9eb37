"""The scalar functions over their whole range, and the matmuls outside the time loop."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from tests.conftest import TRITON

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fused_ntm_kernels.gpu import matmul  # noqa: E402
from fused_ntm_kernels.gpu.primitives import numerics  # noqa: E402
from fused_ntm_kernels.gpu.runtime.launch import launch_kernel  # noqa: E402

pytestmark = pytest.mark.parametrize("backend", [TRITON], indirect=True)

REFERENCE_FUNCTIONS = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": lambda value: torch.nn.functional.softplus(value, threshold=50),
}


@triton.jit
def apply_kernel(values, results, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(results + index, FUNCTION(tl.load(values + index)))


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("name", REFERENCE_FUNCTIONS)
def test_relative_error_is_within_few_ulps(backend, name, dtype):
    special = torch.tensor([0, 0.5, 80, 1e4, 1e30, torch.inf, torch.nan, 1e-30])
    magnitudes = torch.cat([torch.logspace(-12, 1.5, 504), special]).to(dtype)
    values = torch.cat([magnitudes, -magnitudes]).to(backend.device)
    results = torch.empty_like(values)
    launch_kernel(apply_kernel, (1,), values, results, getattr(numerics, name), len(values))

    expected = REFERENCE_FUNCTIONS[name](values.double())
    assert torch.equal(results.isnan(), values.isnan())
    # A GPU's exp(x) is exp2(x · log2 e), whose error grows with |x|.
    max_ulps = 8 + 2 * values.abs().clamp_max(100)
    is_close = (results - expected).abs() <= max_ulps * torch.finfo(dtype).eps * expected.abs()
    assert (is_close | (results == expected) | values.isnan()).all()


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    "dtypes",
    [(float32, float32), (float64, float64), (bfloat16, bfloat16), (float16, float16), (float32, bfloat16)],
    ids=str,
)
def test_matmul_writes_compute_dtype_slice_under_autocast(backend, dtypes, has_bias):
    device, compute_dtype = backend.device, float64 if dtypes[0] == float64 else float32
    left, right = torch.randn(9, 5).to(device, dtypes[0]).t(), torch.randn(9, 7).to(device, dtypes[1])
    bias = torch.randn(7).to(right) if has_bias else None
    output_buffer = torch.zeros(5, 10, dtype=compute_dtype, device=device)
    with torch.autocast(device, bfloat16):
        matmul(left, right, bias, output_buffer[:, 1:8])
    expected = left.double() @ right.double() + (bias.double() if has_bias else 0)
    torch.testing.assert_close(output_buffer, torch.nn.functional.pad(expected, (1, 2)).to(compute_dtype))
