"""Tiling and tile padding do not change results, and sizes above the tile limits raise."""

import pytest
import torch

import fused_ntm
from fused_ntm import functional, reference
from fused_ntm_kernels.interface import CELLS, NTMShape
from tests.conftest import TRITON
from tests.kernels.gpu.cases import MemoryOpsCase, append_gradients, get_tolerances
from tests.kernels.gpu.suites import EDGE_NTMS, EDGE_OPS
from tests.support.comparison import assert_close, get_tolerance
from tests.support.rnn_cases import RNNCase

tiling_module = pytest.importorskip("fused_ntm_kernels.gpu.primitives.tiling", exc_type=ModuleNotFoundError)
ntm_config = pytest.importorskip("fused_ntm_kernels.gpu.ntm.config")

pytestmark = pytest.mark.parametrize("backend", [TRITON], indirect=True)


def test_edge_cases_stream_memory_and_weights_independently(backend):
    op_sizes = [
        (case.num_memory_rows, case.memory_width, case.num_heads)
        for case in EDGE_OPS.cases
        if isinstance(case, MemoryOpsCase)
    ]
    ntm_sizes = [(*case.memory_size, sum(case.head_counts)) for case in EDGE_NTMS.cases]
    for sizes in (op_sizes, ntm_sizes):
        tilings = [tiling_module.make_tiling(torch.float64, *size) for size in sizes]
        actual = {(tiling.streamed, tiling.block_weights < tiling.num_rows) for tiling in tilings}
        assert actual >= {(False, False), (True, False), (False, True)}


def make_streamed_address_arguments(memory):
    """Arguments whose 1,100 weights take two tiles, the second mostly padding."""
    ones = torch.ones(1, dtype=torch.float64)
    shift = torch.tensor([[0.7, 0.2, 0.1]], dtype=torch.float64)
    return [
        memory,
        memory[:, -1].clone(),
        900 * ones,
        ones / 2,
        shift,
        30 * ones,
        torch.eye(1100)[:1].double(),
    ]


@pytest.mark.parametrize("eps", [0.0, 1e-60], ids=["zero", "below float32"])
def test_address_with_padding_and_maximum_in_last_tile(backend, eps):
    arguments = make_streamed_address_arguments(1e-30 * torch.randn(1, 1100, 5, dtype=torch.float64))
    arguments[2], arguments[5] = arguments[2] / 90, arguments[5] / 20  # else rounding dominates the gradients
    results = []
    for ops, device in ((functional, backend.device), (reference, "cpu")):
        inputs = [tensor.detach().to(device).requires_grad_() for tensor in arguments]
        results.append(append_gradients([ops.address(*inputs, eps=eps)], inputs))
    assert_close(*results, *get_tolerances())


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # the interpreter's maximum
@pytest.mark.parametrize("row", [0, 1099])
def test_address_propagates_nan_from_any_tile(backend, row):
    arguments = make_streamed_address_arguments(torch.randn(1, 1100, 5, dtype=torch.float64))
    arguments[0][0, row, 0] = torch.nan
    assert functional.address(*[tensor.to(backend.device) for tensor in arguments]).isnan().all()


@pytest.mark.parametrize("case", [RNNCase("GRU", 5), RNNCase("LSTM", 5, dtype=torch.float16)], ids=str)
def test_rnn_infinite_state_gives_no_nan_from_padding(backend, case):
    layer, input = case.make_layer(backend.device), case.make_arguments(backend.device)[0][0]
    hidden = input.new_zeros(1, case.batch_size, case.hidden_size)
    hidden[0, 0, 0] = torch.inf
    state = (hidden, torch.zeros_like(hidden)) if case.mode == "LSTM" else hidden
    actual = layer(input, state)[0]
    with fused_ntm.use_backend("reference"):
        expected = layer(input, state)[0]
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_close([actual[expected.isfinite()]], [expected[expected.isfinite()]], get_tolerance(case.dtype))


def test_sizes_above_limits_raise(backend):
    memory, weights, add = [
        torch.zeros(1, *shape, device=backend.device) for shape in [(2, 4097), (16, 2), (16, 4097)]
    ]
    with pytest.raises(ValueError, match="at most 4,096 columns and shifts with 16 heads, got M = 4097"):
        functional.write(memory, weights, None, add)
    with pytest.raises(ValueError, match="at most 1,073,741,824 elements in one sequence's memory"):
        ntm_config.make_config(
            torch.float32, NTMShape(CELLS["lstm"].cell_type, 1, 4, 1 << 24, 65, 1, 1, 3), 1
        )
