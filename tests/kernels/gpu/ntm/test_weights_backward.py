"""The kernel that sums an NTM's parameter gradients, on random buffers, against float64 GEMMs."""

from unittest import mock

import pytest
import torch

import fused_ntm
from fused_ntm.ops import ntm as ntm_op
from fused_ntm_kernels.interface import CELLS, NTMGradients, NTMKernelState, NTMSavedTensors, NTMShape
from tests.conftest import TRITON

pytest.importorskip("triton")

from fused_ntm_kernels import gpu
from fused_ntm_kernels.gpu.ntm import weights_backward

pytestmark = pytest.mark.parametrize("backend", [TRITON], indirect=True)

INPUT_SIZE, BATCH_SIZE = 17, 18


@pytest.fixture
def small_tiles():
    with mock.patch.multiple(weights_backward, BLOCK_OUTPUTS=16, BLOCK_INPUTS=16, BLOCK_ROWS=16):
        weights_backward._make_config.cache_clear()
        yield
    weights_backward._make_config.cache_clear()


@pytest.mark.parametrize(
    ("cell_name", "num_layers", "num_tokens", "summed_indices"),
    [("lstm", 1, 33, (0, 1, 2, 3, 4)), ("gru", 2, 16, (1, 3)), ("feedforward", 3, 1, ())],
)
@pytest.mark.usefixtures("small_tiles")
def test_gradients_match_gemms_across_tiles(backend, cell_name, num_layers, num_tokens, summed_indices):
    def make_random(*size):
        return torch.randn(size, device=backend.device)

    cell = CELLS[cell_name]
    shape = NTMShape(cell.cell_type, num_layers, 6, 9, 2, 1, 1, 3)
    input, features, previous_reads = (make_random(num_tokens, size) for size in (INPUT_SIZE, 6 + 2, 2))
    previous_hidden, lower_hidden = (
        make_random(num_layers, num_tokens, 6),
        make_random(num_layers - 1, num_tokens, 6),
    )
    input_gates, hidden_gates = (make_random(num_layers, num_tokens, cell.gate_count * 6) for _ in range(2))
    grad_heads = make_random(num_tokens, shape.head_parameter_count)
    grad_state = [make_random(BATCH_SIZE, *size) for size in ntm_op.get_state_shapes(shape)]
    padding = [None] * (len(NTMKernelState._fields) - len(grad_state))
    grad_state_before = [grad.clone() for grad in grad_state]

    linear_maps = []
    for layer in range(num_layers):
        layer_input = lower_hidden[layer - 1] if layer else torch.cat([input, previous_reads], 1)
        linear_maps += [(input_gates[layer], layer_input)]
        linear_maps += [(hidden_gates[layer], previous_hidden[layer])] * cell.is_recurrent
    linear_maps += [(grad_heads, features[:, :6])]
    expected = [
        tensor
        for grad, map_input in linear_maps
        for tensor in (grad.double().T @ map_input.double(), grad.double().sum(0))
    ]
    expected += [grad_state[index].double().sum(0) for index in summed_indices]

    actual = [torch.full_like(tensor, torch.nan, dtype=torch.float32) for tensor in expected]
    parameter_count = 2 * len(linear_maps)
    sums = dict(zip(summed_indices, actual[parameter_count:]))
    gpu.launch_ntm_weights_backward(
        shape,
        input,
        features,
        NTMSavedTensors(None, None, previous_hidden, previous_reads, lower_hidden, None),
        NTMGradients(input_gates, hidden_gates, grad_heads, NTMKernelState(*grad_state, *padding), None),
        actual[:parameter_count],
        NTMKernelState(*map(sums.get, range(len(NTMKernelState._fields)))),
    )
    torch.testing.assert_close(actual, [tensor.float() for tensor in expected])
    torch.testing.assert_close(grad_state, grad_state_before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "limit", [(gpu, "MAX_FUSED_GRADIENT_ROWS"), (ntm_op.gradients, "_MAX_FUSED_MULTIPLY_ADDS")]
)
def test_gemm_fallback_above_limit_matches_kernel(backend, limit):
    ntm = fused_ntm.NTM(3, 2, hidden_size=4, memory_size=(4, 2), memory_init="learned", device=backend.device)
    loss = ntm(torch.randn(1, 2, 3, device=backend.device))[0].square().sum()
    with mock.patch.object(
        gpu, "launch_ntm_weights_backward", wraps=gpu.launch_ntm_weights_backward
    ) as launcher:
        expected = torch.autograd.grad(loss, list(ntm.parameters()), retain_graph=True)
        with mock.patch.object(*limit, 1):
            actual = torch.autograd.grad(loss, list(ntm.parameters()))
    assert launcher.call_count == 1
    torch.testing.assert_close(actual, expected)
