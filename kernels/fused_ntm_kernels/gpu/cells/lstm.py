"""The pointwise part of the LSTM cell. The gates are in torch's order: input, forget, candidate, output."""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.primitives.numerics import sigmoid, sigmoid_backward, tanh, tanh_backward


@triton.jit
def apply_lstm_cell(gates: tl.tuple, previous_cell_state: tl.tensor) -> tl.tuple:
    """c' = f·c + i·g and h' = o·tanh(c'). The results are those of `apply_cell`."""
    input_gate, forget_gate = sigmoid(gates[0]), sigmoid(gates[1])
    candidate, output_gate = tanh(gates[2]), sigmoid(gates[3])
    cell_state = forget_gate * previous_cell_state + input_gate * candidate
    activated_gates = input_gate, forget_gate, candidate, output_gate
    return output_gate * tanh(cell_state), cell_state, activated_gates, previous_cell_state


@triton.jit
def apply_lstm_cell_backward(
    grad_hidden: tl.tensor,
    grad_cell_state: tl.tensor,
    activated_gates: tl.tuple,
    previous_cell_state: tl.tensor,
) -> tl.tuple:
    """The results are those of `apply_cell_backward`."""
    input_gate, forget_gate, candidate, output_gate = activated_gates
    tanh_cell_state = tanh(forget_gate * previous_cell_state + input_gate * candidate)
    grad_cell_state += tanh_backward(grad_hidden * output_gate, tanh_cell_state)
    grad_gates = (
        sigmoid_backward(grad_cell_state * candidate, input_gate),
        sigmoid_backward(grad_cell_state * previous_cell_state, forget_gate),
        tanh_backward(grad_cell_state * input_gate, candidate),
        sigmoid_backward(grad_hidden * tanh_cell_state, output_gate),
    )
    return grad_gates, grad_gates, grad_cell_state * forget_gate
