"""The LSTM cell for one sequence. `dispatch` describes the arguments, which all cells share."""

from fused_ntm_kernels.cpu.primitives.numerics import sigmoid, tanh
from fused_ntm_kernels.cpu.primitives.simd import Lanes, count_lanes, load_masked, store_masked
from fused_ntm_kernels.cpu.primitives.views import View1D, View2D, is_present
from fused_ntm_kernels.cpu.runtime.jit import inline_function

_INPUT, _FORGET, _CANDIDATE, _OUTPUT = range(4)


@inline_function
def _load_gate_sum(gates: View2D, hidden_gates: View2D, gate: int, index: int, hidden_size: int) -> Lanes:
    return load_masked(gates[gate], index, hidden_size) + load_masked(hidden_gates[gate], index, hidden_size)


@inline_function
def apply_lstm_cell(
    hidden_size: int,
    gates: View2D,
    hidden_gates: View2D,
    cell_state: View1D,
    new_hidden: View1D,
    new_cell_state: View1D,
) -> None:
    """c' = f·c + i·g and h' = o·tanh(c'). ``new_cell_state`` may alias ``cell_state``."""
    for i in range(0, hidden_size, count_lanes(gates)):
        input_gate = sigmoid(_load_gate_sum(gates, hidden_gates, _INPUT, i, hidden_size))
        forget_gate = sigmoid(_load_gate_sum(gates, hidden_gates, _FORGET, i, hidden_size))
        candidate = tanh(_load_gate_sum(gates, hidden_gates, _CANDIDATE, i, hidden_size))
        output_gate = sigmoid(_load_gate_sum(gates, hidden_gates, _OUTPUT, i, hidden_size))
        previous = load_masked(cell_state, i, hidden_size)
        store_masked(new_cell_state, i, hidden_size, forget_gate * previous + input_gate * candidate)
        store_masked(gates[_INPUT], i, hidden_size, input_gate)
        store_masked(gates[_FORGET], i, hidden_size, forget_gate)
        store_masked(gates[_CANDIDATE], i, hidden_size, candidate)
        store_masked(gates[_OUTPUT], i, hidden_size, output_gate)
    for i in range(0, hidden_size, count_lanes(gates)):  # a second loop halves the dependency chain
        output_gate = load_masked(gates[_OUTPUT], i, hidden_size)
        activation = tanh(load_masked(new_cell_state, i, hidden_size))
        store_masked(new_hidden, i, hidden_size, output_gate * activation)


@inline_function
def apply_lstm_cell_backward(
    hidden_size: int,
    gates: View2D,
    cell_state: View1D,
    _cell_intermediate: View1D,
    grad_new_hidden: View1D,
    grad_new_cell_state: View1D,
    grad_gates: View2D,
    _grad_hidden_gates: View2D,
    grad_cell_state: View1D,
) -> None:
    for i in range(0, hidden_size, count_lanes(gates)):
        input_gate = load_masked(gates[_INPUT], i, hidden_size)
        forget_gate = load_masked(gates[_FORGET], i, hidden_size)
        candidate = load_masked(gates[_CANDIDATE], i, hidden_size)
        output_gate = load_masked(gates[_OUTPUT], i, hidden_size)
        previous = load_masked(cell_state, i, hidden_size)
        grad_hidden = load_masked(grad_new_hidden, i, hidden_size)
        activation = tanh(forget_gate * previous + input_gate * candidate)
        grad = grad_hidden * output_gate * (1 - activation * activation)  # of c'
        if is_present(grad_new_cell_state):
            grad += load_masked(grad_new_cell_state, i, hidden_size)
        store_masked(grad_gates[_INPUT], i, hidden_size, grad * candidate * input_gate * (1 - input_gate))
        store_masked(grad_gates[_FORGET], i, hidden_size, grad * previous * forget_gate * (1 - forget_gate))
        store_masked(grad_gates[_CANDIDATE], i, hidden_size, grad * input_gate * (1 - candidate * candidate))
        grad_output_gate = grad_hidden * activation * output_gate * (1 - output_gate)
        store_masked(grad_gates[_OUTPUT], i, hidden_size, grad_output_gate)
        store_masked(grad_cell_state, i, hidden_size, grad * forget_gate)
