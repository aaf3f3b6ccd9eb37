"""The pointwise part of the GRU cell. The gates are in torch's order: reset, update, candidate."""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.primitives.numerics import sigmoid, sigmoid_backward, tanh, tanh_backward


@triton.jit
def apply_gru_cell(input_gates: tl.tuple, hidden_gates: tl.tuple, previous_hidden: tl.tensor) -> tl.tuple:
    """n = tanh(x_n + r·(W_hn·h + b_hn)) and h' = n + z·(h - n). The results are those of `apply_cell`."""
    reset_gate = sigmoid(input_gates[0] + hidden_gates[0])
    update_gate = sigmoid(input_gates[1] + hidden_gates[1])
    candidate = tanh(input_gates[2] + reset_gate * hidden_gates[2])
    hidden = candidate + update_gate * (previous_hidden - candidate)
    return hidden, hidden, (reset_gate, update_gate, candidate), hidden_gates[2]


@triton.jit
def apply_gru_cell_backward(
    grad_hidden: tl.tensor, activated_gates: tl.tuple, hidden_candidate: tl.tensor, previous_hidden: tl.tensor
) -> tl.tuple:
    """``hidden_candidate`` is W_hn·h + b_hn. The results are those of `apply_cell_backward`."""
    reset_gate, update_gate, candidate = activated_gates
    grad_candidate = tanh_backward(grad_hidden * (1 - update_gate), candidate)
    grad_reset = sigmoid_backward(grad_candidate * hidden_candidate, reset_gate)
    grad_update = sigmoid_backward(grad_hidden * (previous_hidden - candidate), update_gate)
    grad_input_gates = grad_reset, grad_update, grad_candidate
    grad_hidden_gates = grad_reset, grad_update, grad_candidate * reset_gate
    return grad_input_gates, grad_hidden_gates, grad_hidden * update_gate
