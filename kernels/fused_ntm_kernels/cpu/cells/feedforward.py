"""The feedforward cell for one sequence. `dispatch` describes the arguments, which all cells share."""

from fused_ntm_kernels.cpu.primitives.numerics import tanh
from fused_ntm_kernels.cpu.primitives.simd import count_lanes, full_like, load_masked, store_masked
from fused_ntm_kernels.cpu.primitives.views import View1D, View2D
from fused_ntm_kernels.cpu.runtime.jit import inline_function


@inline_function
def apply_feedforward_cell(
    hidden_size: int,
    gates: View2D,
    _hidden_gates: View2D,
    _hidden: View1D,
    new_hidden: View1D,
    _cell_intermediate: View1D,
) -> None:
    """h' = tanh(W_ih·x + b_ih)"""
    for i in range(0, hidden_size, count_lanes(gates)):
        activation = tanh(load_masked(gates[0], i, hidden_size))
        store_masked(gates[0], i, hidden_size, activation)
        store_masked(new_hidden, i, hidden_size, activation)


@inline_function
def apply_feedforward_cell_backward(
    hidden_size: int,
    gates: View2D,
    _hidden: View1D,
    _cell_intermediate: View1D,
    grad_new_hidden: View1D,
    _grad_new_cell_state: View1D,
    grad_gates: View2D,
    _grad_hidden_gates: View2D,
    grad_hidden: View1D,
) -> None:
    for i in range(0, hidden_size, count_lanes(gates)):
        activation, grad = load_masked(gates[0], i, hidden_size), load_masked(grad_new_hidden, i, hidden_size)
        store_masked(grad_gates[0], i, hidden_size, grad * (1 - activation * activation))
        store_masked(grad_hidden, i, hidden_size, full_like(grad, 0))
