"""The state of a group of sequences in one direction, or its gradient."""

from fused_ntm_kernels.cpu.primitives.matrices import copy_matrix, zero_matrix
from fused_ntm_kernels.cpu.primitives.sequence_groups import (
    MetadataArgument,
    StridedRange,
    get_index,
    is_reset,
    select_rows,
)
from fused_ntm_kernels.cpu.primitives.views import View2D, View3D, is_present, select_column, slice_rows
from fused_ntm_kernels.cpu.rnn.config import RNNConfig, SavedArgument, StateArgument
from fused_ntm_kernels.cpu.rnn.step import RecurrentLayer, SavedStep
from fused_ntm_kernels.cpu.runtime.jit import inline_function
from fused_ntm_kernels.cpu.runtime.worker import Worker, allocate_2d
from fused_ntm_kernels.interface import CELL_SPECS


@inline_function
def allocate_layer(
    worker: Worker, config: RNNConfig, weights: View3D, addend: View2D, num_slots: int
) -> RecurrentLayer:
    return RecurrentLayer(
        cell_type=config.cell_type,
        hidden_size=config.hidden_size,
        output_size=config.output_size,
        weights=weights,
        addend=addend,
        hidden=allocate_2d(worker, num_slots, config.output_size),
        cell_state=allocate_2d(worker, num_slots, config.hidden_size),
    )


@inline_function
def load_state(layer: RecurrentLayer, state: StateArgument, direction: int, group: StridedRange) -> None:
    """A null member of ``state`` reads as zeros."""
    copy_matrix(layer.hidden, select_rows(state.hidden[direction], group), group.size, layer.output_size)
    copy_matrix(layer.cell_state, select_rows(state.cell[direction], group), group.size, layer.hidden_size)


@inline_function
def store_state(layer: RecurrentLayer, state: StateArgument, direction: int, group: StridedRange) -> None:
    if is_present(state.hidden):
        copy_matrix(select_rows(state.hidden[direction], group), layer.hidden, group.size, layer.output_size)
    if CELL_SPECS[layer.cell_type].has_cell_state and is_present(state.cell):
        cell_state = select_rows(state.cell[direction], group)
        copy_matrix(cell_state, layer.cell_state, group.size, layer.hidden_size)


@inline_function
def apply_resets(layer: RecurrentLayer, metadata: MetadataArgument, rows: StridedRange) -> None:
    """Zeroes the state of each sequence that is reset at its row of ``rows``."""
    for slot in range(rows.size if is_present(metadata.reset) else 0):
        if is_reset(metadata, get_index(rows, slot)):
            zero_matrix(slice_rows(layer.hidden, slot), 1, layer.output_size)
            zero_matrix(slice_rows(layer.cell_state, slot), 1, layer.hidden_size)


@inline_function
def select_step(tensor: View3D, direction: int, rows: StridedRange) -> View2D:
    """``tensor[rows, direction]``"""
    return select_rows(select_column(tensor, direction), rows)


@inline_function
def select_saved_step(gates: View3D, saved: SavedArgument, direction: int, rows: StridedRange) -> SavedStep:
    return SavedStep(
        gates=select_step(gates, direction, rows),
        cell_intermediate=select_step(saved.cell_intermediate, direction, rows),
        previous_hidden=select_step(saved.previous_hidden, direction, rows),
    )
