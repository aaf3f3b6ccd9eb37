"""The exchange between cooperating programs: non-finite data, timeouts and precision."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from tests.conftest import TRITON
from tests.kernels.gpu.cases import RNNVariantCase
from tests.support.comparison import compute_relative_error, list_tensors, run_forward_backward
from tests.support.rnn_cases import RNNCase

pytest.importorskip("triton")

pytestmark = pytest.mark.parametrize("backend", [TRITON], indirect=True)
VARIANTS = ["all-gather", "reduce-scatter"]


@pytest.mark.parametrize(("variant", "dtype"), list(zip(VARIANTS, [torch.bfloat16, torch.float32])))
def test_nan_with_all_bits_set_stays_in_its_sequence(variant, dtype, backend):
    layer = RNNVariantCase(
        variant, RNNCase("GRU", 32, "state", dtype, batch_size=3), (4, 16), tf32=dtype == torch.float32
    )
    (input, state), _ = layer.case.make_arguments(backend.device)
    state.data[0, 0, :2].view(torch.uint8).fill_(255)
    input.data[1, 1, 0] = torch.nan
    with layer.use_config(backend.device):
        output, _, grad_input, *_ = run_forward_backward(layer.case.make_layer(backend.device), input, state)
    assert output[:, 0].isnan().all()
    assert output[1:, 1].isnan().all()
    assert grad_input[:, :2].isnan().all()
    assert all(tensor.isfinite().all() for tensor in (output[0, 1], output[:, 2], grad_input[:, 2]))


def test_reset_clears_nan_state(backend):
    layer = RNNVariantCase("all-gather", RNNCase("LSTM", 32, batch_size=1), (1, 16))
    input, reset = torch.randn(3, 1, 3, device=backend.device), torch.tensor([[False], [False], [True]])
    input[0] = torch.nan
    with layer.use_config(backend.device):
        output = layer.case.make_layer(backend.device)(input, reset=reset.to(backend.device))[0]
    assert output[:2].isnan().all()
    assert output[2].isfinite().all()


@contextmanager
def drop_last_program():
    """In the first launch, each group's last program never runs, although it is counted as finished."""
    from fused_ntm_kernels.gpu.primitives import exchange
    from fused_ntm_kernels.gpu.rnn import launchers

    launch = launchers.launch_kernel

    def launch_without_last(kernel, grid, *arguments, **options):
        *_, first_block, _, buffer, _, _, _ = arguments
        if first_block == 0:
            buffer[exchange.FINISHED_COUNT.value] += grid[0]
            grid = grid[0], grid[1] - 1
        launch(kernel, grid, *arguments, **options)

    with (
        mock.patch.object(launchers, "launch_kernel", launch_without_last),
        mock.patch.object(exchange, "MAX_POLL_COUNT", 100),
    ):
        yield


@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
def test_timeout_fills_all_results_with_nan_and_the_next_call_raises(failing_pass, backend):
    # The second sequence has a separate launch, in which no wait times out.
    layer = RNNVariantCase("all-gather", RNNCase("LSTM", 32, "state", length=1), (1, 16), sm_count=2)
    module, ((input, state), _) = (
        layer.case.make_layer(backend.device),
        layer.case.make_arguments(backend.device),
    )
    with layer.use_config(backend.device):
        expected = list_tensors(module(input, state))
        with drop_last_program():
            if failing_pass == "forward":
                results = list_tensors(module(input, state))
            else:
                results = torch.autograd.grad(expected[0].sum(), [input, *state, *module.parameters()])
        assert all(result.isnan().all() for result in results)
        with pytest.raises(RuntimeError, match=r"timed out .* filled its outputs with NaN"):
            module(input, state)
        assert all(map(torch.equal, list_tensors(module(input, state)), expected))


@pytest.mark.parametrize(
    ("variant", "partition", "forced"),
    [("single-program", None, False), ("stepwise", None, True), ("all-gather", (1, 16), False)],
)
def test_tf32_operands_are_rounded_and_not_truncated(variant, partition, forced, backend):
    """Truncating both operands of a matmul of positive numbers would make it about 7e-4 too small."""
    layer = RNNVariantCase(
        variant,
        RNNCase("GRU", 32, "no-bias", length=1, batch_size=1, input_size=32),
        partition,
        forced,
        tf32=True,
    )
    module = layer.case.make_layer(backend.device).requires_grad_(False)
    for weight in module.parameters():
        weight.uniform_(0, 1e-3)[32:64].neg_().mul_(1e5)  # a closed update gate leaves the candidate's sum
    input, state = torch.rand(2, 1, 1, 32, device=backend.device)
    with layer.use_config(backend.device):
        actual = module(input, state)[0]
    expected = torch.nn.GRU.forward(module.double(), input.double(), state.double())[0]
    assert 1e-6 < compute_relative_error(actual, expected) < 1.5e-4
