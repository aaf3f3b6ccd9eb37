"""The GEMM kernel of the recurrent layers: strides, several tiles, split-K, and the precision flag."""

from unittest import mock

import pytest
import torch

from fused_ntm.testing.timer import use_precision
from tests.conftest import TRITON
from tests.support.comparison import compute_relative_error

pytest.importorskip("triton")

from fused_ntm_kernels.gpu.rnn import matmul

pytestmark = pytest.mark.parametrize("backend", [TRITON], indirect=True)


@pytest.mark.parametrize("is_matmul_tf32", [False, True])
@pytest.mark.parametrize(
    ("num_tokens", "inner_size", "column_count"), [(1, 1, 1), (530, 140, 68), (130, 33, 7)]
)
def test_float32_precision_follows_rnn_flag_not_matmul_flag(
    backend, num_tokens, inner_size, column_count, is_matmul_tf32
):
    left = torch.randn(num_tokens, 2, inner_size, device=backend.device)[:, 1]
    right, tokens = [
        torch.randn(size, column_count, device=backend.device) for size in (inner_size, num_tokens)
    ]
    bias = torch.randn(column_count, 2, device=backend.device)[:, 0]
    output, gradient = torch.full_like(tokens, torch.nan), torch.full_like(right, torch.nan)
    with (
        use_precision(torch.backends.cudnn.rnn, not is_matmul_tf32),
        use_precision(torch.backends.cuda.matmul, is_matmul_tf32),
        mock.patch.object(matmul, "launch_kernel", side_effect=matmul.launch_kernel) as launch,
    ):
        matmul.rnn_matmul(left, right, bias, output)
        matmul.rnn_weight_matmul(left, tokens, gradient)
    assert launch.call_args.args[1][1] == (2 if num_tokens > 512 else 1)
    low, high = (0, 1e-6) if is_matmul_tf32 else (1e-6, 1e-3)
    assert low <= compute_relative_error(output, left.double() @ right.double() + bias) < high
    assert low <= compute_relative_error(gradient, left.double().t() @ tokens.double()) < high
