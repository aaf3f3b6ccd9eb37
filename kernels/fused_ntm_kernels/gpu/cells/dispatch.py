"""The interface of a cell to the kernels, and the only code that tests the cell type.

``CELL`` is a `CellSpec`. All tiles have one shape and the compute dtype, and *gates* are a tuple of
``CELL.gate_count`` tiles. A cell's *state* is c if ``CELL.has_cell_state``, and otherwise h.
"""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.cells.feedforward import apply_feedforward_cell, apply_feedforward_cell_backward
from fused_ntm_kernels.gpu.cells.gru import apply_gru_cell, apply_gru_cell_backward
from fused_ntm_kernels.gpu.cells.lstm import apply_lstm_cell, apply_lstm_cell_backward
from fused_ntm_kernels.interface import CELLS

FEEDFORWARD = tl.constexpr(CELLS["feedforward"].cell_type)
LSTM = tl.constexpr(CELLS["lstm"].cell_type)
GRU = tl.constexpr(CELLS["gru"].cell_type)


@triton.jit
def load_gates(pointers: tl.tensor, hidden_size: tl.tensor, mask: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """``pointers`` address the first of G gates, which are ``hidden_size`` elements apart."""
    gates = ()
    for gate in tl.static_range(G):
        gates += (tl.load(pointers + gate * hidden_size, mask, 0),)
    return gates


@triton.jit
def store_gates(pointers: tl.tensor, hidden_size: tl.tensor, mask: tl.tensor, gates: tl.tuple) -> None:
    for gate in tl.static_range(len(gates)):
        tl.store(pointers + gate * hidden_size, gates[gate], mask)


@triton.jit
def _add_gates(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    total = ()
    for gate in tl.static_range(len(left)):
        total += (left[gate] + right[gate],)
    return total


@triton.jit
def apply_cell(
    gates: tl.tuple, hidden_gates: tl.tuple, previous_state: tl.tensor, CELL: tl.constexpr
) -> tl.tuple:
    """The pointwise part of one step.

    Args:
        gates: W_ih·x + b_ih.
        hidden_gates: W_hh·h + b_hh. None if ``gates`` includes it, or if the cell is not recurrent.
        previous_state: None if the cell is not recurrent.

    Returns:
        The new h, the new state, and the two values to save for backward: the activated gates and
        ``cell_intermediate``. With ``CELL.has_cell_state``, the latter must be ``previous_state``.
    """
    if hidden_gates is not None and not CELL.has_separate_hidden_gates:
        gates = _add_gates(gates, hidden_gates)
    if CELL.cell_type == LSTM:
        return apply_lstm_cell(gates, previous_state)
    elif CELL.cell_type == GRU:
        return apply_gru_cell(gates, hidden_gates, previous_state)
    else:
        tl.static_assert(CELL.cell_type == FEEDFORWARD, "apply_cell has no branch for CELL.cell_type")
        return apply_feedforward_cell(gates)


@triton.jit
def apply_cell_backward(
    grad_hidden: tl.tensor,
    grad_cell_state: tl.tensor,
    activated_gates: tl.tuple,
    cell_intermediate: tl.tensor,
    previous_state: tl.tensor,
    CELL: tl.constexpr,
) -> tl.tuple:
    """The backward pass of `apply_cell`. An argument that the cell does not have may be None.

    Returns:
        The gradients of W_ih·x + b_ih, of W_hh·h + b_hh, and of ``previous_state``. The last excludes the
        path through W_hh.
    """
    if CELL.cell_type == LSTM:
        return apply_lstm_cell_backward(grad_hidden, grad_cell_state, activated_gates, previous_state)
    elif CELL.cell_type == GRU:
        return apply_gru_cell_backward(grad_hidden, activated_gates, cell_intermediate, previous_state)
    else:
        tl.static_assert(
            CELL.cell_type == FEEDFORWARD, "apply_cell_backward has no branch for CELL.cell_type"
        )
        return apply_feedforward_cell_backward(grad_hidden, activated_gates)
