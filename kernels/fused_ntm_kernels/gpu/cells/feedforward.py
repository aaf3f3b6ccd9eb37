"""The pointwise part of a feedforward controller layer.

It has one gate and no state, so its results for the state and ``cell_intermediate`` are unused placeholders.
"""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.primitives.numerics import tanh, tanh_backward


@triton.jit
def apply_feedforward_cell(gates: tl.tuple) -> tl.tuple:
    """h' = tanh(W_ih·x + b_ih). The results are those of `apply_cell`."""
    hidden = tanh(gates[0])
    return hidden, hidden, (hidden,), hidden


@triton.jit
def apply_feedforward_cell_backward(grad_hidden: tl.tensor, activated_gates: tl.tuple) -> tl.tuple:
    """The results are those of `apply_cell_backward`."""
    grad_gates = (tanh_backward(grad_hidden, activated_gates[0]),)
    return grad_gates, grad_gates, grad_hidden
