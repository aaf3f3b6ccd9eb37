"""The GRU cell for one sequence. `dispatch` describes the arguments, which all cells share."""

from fused_ntm_kernels.cpu.primitives.numerics import sigmoid, tanh
from fused_ntm_kernels.cpu.primitives.simd import count_lanes, load_masked, store_masked
from fused_ntm_kernels.cpu.primitives.views import View1D, View2D, is_present
from fused_ntm_kernels.cpu.runtime.jit import inline_function

_RESET, _UPDATE, _CANDIDATE = range(3)


@inline_function
def apply_gru_cell(
    hidden_size: int,
    gates: View2D,
    hidden_gates: View2D,
    hidden: View1D,
    new_hidden: View1D,
    saved_hidden_candidate: View1D,
) -> None:
    """n = tanh(W_in·x + b_in + r·(W_hn·h + b_hn)) and h' = n + z·(h − n).

    ``new_hidden`` may alias ``hidden``. ``saved_hidden_candidate`` gets W_hn·h + b_hn, unless it is null.
    """
    end = 2 * hidden_size  # the reset and update gates are adjacent
    for i in range(0, end, count_lanes(gates)):
        gate_sum = load_masked(gates[_RESET], i, end) + load_masked(hidden_gates[_RESET], i, end)
        store_masked(gates[_RESET], i, end, sigmoid(gate_sum))
    for i in range(0, hidden_size, count_lanes(gates)):
        reset = load_masked(gates[_RESET], i, hidden_size)
        update = load_masked(gates[_UPDATE], i, hidden_size)
        hidden_candidate = load_masked(hidden_gates[_CANDIDATE], i, hidden_size)
        candidate = tanh(load_masked(gates[_CANDIDATE], i, hidden_size) + reset * hidden_candidate)
        store_masked(gates[_CANDIDATE], i, hidden_size, candidate)
        previous = load_masked(hidden, i, hidden_size)
        store_masked(new_hidden, i, hidden_size, candidate + update * (previous - candidate))
        if is_present(saved_hidden_candidate):
            store_masked(saved_hidden_candidate, i, hidden_size, hidden_candidate)


@inline_function
def apply_gru_cell_backward(
    hidden_size: int,
    gates: View2D,
    hidden: View1D,
    hidden_candidate: View1D,
    grad_new_hidden: View1D,
    _grad_new_cell_state: View1D,
    grad_input_gates: View2D,
    grad_hidden_gates: View2D,
    grad_hidden: View1D,
) -> None:
    for i in range(0, hidden_size, count_lanes(gates)):
        reset = load_masked(gates[_RESET], i, hidden_size)
        update = load_masked(gates[_UPDATE], i, hidden_size)
        candidate = load_masked(gates[_CANDIDATE], i, hidden_size)
        grad = load_masked(grad_new_hidden, i, hidden_size)
        grad_candidate = grad * (1 - update) * (1 - candidate * candidate)
        grad_reset = grad_candidate * load_masked(hidden_candidate, i, hidden_size) * reset * (1 - reset)
        grad_update = grad * (load_masked(hidden, i, hidden_size) - candidate) * update * (1 - update)
        store_masked(grad_input_gates[_RESET], i, hidden_size, grad_reset)
        store_masked(grad_hidden_gates[_RESET], i, hidden_size, grad_reset)
        store_masked(grad_input_gates[_UPDATE], i, hidden_size, grad_update)
        store_masked(grad_hidden_gates[_UPDATE], i, hidden_size, grad_update)
        store_masked(grad_input_gates[_CANDIDATE], i, hidden_size, grad_candidate)
        store_masked(grad_hidden_gates[_CANDIDATE], i, hidden_size, grad_candidate * reset)
        store_masked(grad_hidden, i, hidden_size, grad * update)
