"""One time step of one layer for a group of sequences: the matmul by W_hh, and the cell.

Both the recurrent layer's kernels and the NTM's controller call it.
"""

from typing import NamedTuple

from fused_ntm_kernels.cpu.cells.dispatch import (
    CellArguments,
    CellBackwardArguments,
    apply_cell,
    apply_cell_backward,
)
from fused_ntm_kernels.cpu.primitives.matrices import copy_matrix
from fused_ntm_kernels.cpu.primitives.packed_matmul import multiply_step_weights
from fused_ntm_kernels.cpu.primitives.views import View2D, View3D, is_present
from fused_ntm_kernels.cpu.runtime.jit import device_function
from fused_ntm_kernels.interface import CELL_SPECS


class RecurrentLayer(NamedTuple):
    """A layer's weights, and its state with one row per slot. In backward, the state holds its gradient."""

    cell_type: int
    hidden_size: int  # U
    output_size: int  # P
    weights: View3D  # W_hh, from `prepare_step_weights`
    addend: View2D  # b_hh in forward, zeros in backward
    hidden: View2D  # [slots, P]
    cell_state: View2D  # [slots, U]


class SavedStep(NamedTuple):
    """One step's rows of the saved tensors. If nothing is saved, all but ``gates`` are null."""

    gates: View2D
    cell_intermediate: View2D
    previous_hidden: View2D


@device_function
def run_recurrent_step(
    layer: RecurrentLayer, step: int, num_slots: int, saved: SavedStep, hidden_gates: View2D, out: View2D
) -> None:
    """``saved.gates`` holds W_ih·x + b_ih, and ``hidden_gates`` is scratch.

    ``out`` gets the cell's output. It is ``layer.hidden`` unless a projection follows.
    """
    cell = CELL_SPECS[layer.cell_type]
    if cell.is_recurrent:
        if is_present(saved.previous_hidden):
            copy_matrix(saved.previous_hidden, layer.hidden, num_slots, layer.output_size)
            if cell.has_cell_state:
                copy_matrix(saved.cell_intermediate, layer.cell_state, num_slots, layer.hidden_size)
        shape = num_slots, layer.output_size, cell.gate_count * layer.hidden_size
        multiply_step_weights(step, hidden_gates, layer.addend, layer.hidden, layer.weights, shape)
    arguments = CellArguments(
        gates=saved.gates,
        hidden_gates=hidden_gates,
        state=layer.cell_state if cell.has_cell_state else layer.hidden,
        new_hidden=out,
        cell_intermediate=layer.cell_state if cell.has_cell_state else saved.cell_intermediate,
    )
    apply_cell(layer.cell_type, layer.hidden_size, arguments, 0, num_slots)


@device_function
def run_recurrent_step_backward(
    layer: RecurrentLayer,
    step: int,
    num_slots: int,
    saved: SavedStep,
    grad_out: View2D,
    grad_input_gates: View2D,
    grad_hidden_gates: View2D,
) -> None:
    """Backpropagates the layer's state gradients through one step, and writes the gate gradients."""
    cell = CELL_SPECS[layer.cell_type]
    arguments = CellBackwardArguments(
        gates=saved.gates,
        state=saved.cell_intermediate if cell.has_cell_state else saved.previous_hidden,
        cell_intermediate=saved.cell_intermediate,
        grad_new_hidden=grad_out,
        grad_new_cell_state=layer.cell_state,
        grad_input_gates=grad_input_gates,
        grad_hidden_gates=grad_hidden_gates,
        grad_state=layer.cell_state if cell.has_cell_state else layer.hidden,
    )
    apply_cell_backward(layer.cell_type, layer.hidden_size, arguments, 0, num_slots)
    if cell.is_recurrent:
        addend = layer.addend if cell.has_cell_state else layer.hidden
        shape = num_slots, cell.gate_count * layer.hidden_size, layer.output_size
        multiply_step_weights(step, layer.hidden, addend, grad_hidden_gates, layer.weights, shape)
