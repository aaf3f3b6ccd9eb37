"""The only code in this backend that branches on which cell it is.

To add a cell, add its `CellSpec` to the interface, a module with its forward and backward functions, and one
branch to each function here. A cell's functions take ``hidden_size`` and then one row of each field below,
in order: gates as [G, U], and the others as [U].
"""

from typing import NamedTuple

from fused_ntm_kernels.cpu.cells.feedforward import apply_feedforward_cell, apply_feedforward_cell_backward
from fused_ntm_kernels.cpu.cells.gru import apply_gru_cell, apply_gru_cell_backward
from fused_ntm_kernels.cpu.cells.lstm import apply_lstm_cell, apply_lstm_cell_backward
from fused_ntm_kernels.cpu.primitives.views import View2D, add_leading_axis
from fused_ntm_kernels.cpu.runtime.jit import device_function
from fused_ntm_kernels.interface import CELLS

_FEEDFORWARD = CELLS["feedforward"].cell_type
_LSTM = CELLS["lstm"].cell_type
_GRU = CELLS["gru"].cell_type
# A kernel cannot raise, so a cell without a branch would leave its outputs unwritten.
if _unsupported := [
    name for name, cell in CELLS.items() if cell.cell_type not in (_FEEDFORWARD, _LSTM, _GRU)
]:
    raise NotImplementedError(f"apply_cell and apply_cell_backward have no branch for {_unsupported}")


class CellArguments(NamedTuple):
    """One row per sequence."""

    gates: View2D  # W_ih·x + b_ih, replaced by the activated gates
    hidden_gates: View2D  # W_hh·h + b_hh, which the cell adds to `gates` itself
    state: View2D  # c if the cell `has_cell_state`, else h
    new_hidden: View2D  # output; may alias `state`
    cell_intermediate: View2D  # output: the new c if it `has_cell_state`, else a value for backward, or null


class CellBackwardArguments(NamedTuple):
    """One row per sequence. The last three are outputs."""

    gates: View2D  # activated
    state: View2D
    cell_intermediate: View2D  # only for a cell without `has_cell_state`
    grad_new_hidden: View2D
    grad_new_cell_state: View2D  # null reads as zeros
    grad_input_gates: View2D
    grad_hidden_gates: View2D  # aliases `grad_input_gates` unless the cell `has_separate_hidden_gates`
    grad_state: View2D  # excludes the term through W_hh; may alias the gradient of the new state


@device_function
def apply_cell(cell_type: int, hidden_size: int, arguments: CellArguments, begin: int, end: int) -> None:
    """The pointwise part of one step, for the rows from ``begin`` to ``end``."""
    for row in range(begin, end):
        row_arguments = (
            hidden_size,
            add_leading_axis(arguments.gates[row], hidden_size),
            add_leading_axis(arguments.hidden_gates[row], hidden_size),
            arguments.state[row],
            arguments.new_hidden[row],
            arguments.cell_intermediate[row],
        )
        if cell_type == _LSTM:
            apply_lstm_cell(*row_arguments)
        elif cell_type == _GRU:
            apply_gru_cell(*row_arguments)
        elif cell_type == _FEEDFORWARD:
            apply_feedforward_cell(*row_arguments)


@device_function
def apply_cell_backward(
    cell_type: int, hidden_size: int, arguments: CellBackwardArguments, begin: int, end: int
) -> None:
    """The backward pass of `apply_cell`."""
    for row in range(begin, end):
        row_arguments = (
            hidden_size,
            add_leading_axis(arguments.gates[row], hidden_size),
            arguments.state[row],
            arguments.cell_intermediate[row],
            arguments.grad_new_hidden[row],
            arguments.grad_new_cell_state[row],
            add_leading_axis(arguments.grad_input_gates[row], hidden_size),
            add_leading_axis(arguments.grad_hidden_gates[row], hidden_size),
            arguments.grad_state[row],
        )
        if cell_type == _LSTM:
            apply_lstm_cell_backward(*row_arguments)
        elif cell_type == _GRU:
            apply_gru_cell_backward(*row_arguments)
        elif cell_type == _FEEDFORWARD:
            apply_feedforward_cell_backward(*row_arguments)
