"""The state of a group of sequences during an NTM's sequence kernel, or its gradient."""

from typing import NamedTuple

from fused_ntm_kernels.cpu.ntm.config import NTMConfig, StateArgument
from fused_ntm_kernels.cpu.primitives.matrices import accumulate_matrix, copy_matrix, transpose_matrix
from fused_ntm_kernels.cpu.primitives.views import (
    View2D,
    View3D,
    add_leading_axis,
    is_present,
    make_null_view,
    select_column,
    slice_rows,
)
from fused_ntm_kernels.cpu.runtime.jit import device_function, inline_function
from fused_ntm_kernels.cpu.runtime.worker import Worker, allocate_2d, allocate_3d
from fused_ntm_kernels.interface import CELL_SPECS, NTMKernelState


class GroupState(NamedTuple):
    memory: View3D  # [slots, M, N]: transposed
    weights: View3D  # [slots, H, N]
    reads: View2D  # [slots, Hr·M]
    hidden: View3D  # [L, slots, U]
    cell_state: View3D  # [L, slots, U]


@device_function
def allocate_group_state(worker: Worker, config: NTMConfig, num_slots: int) -> GroupState:
    return GroupState(
        memory=allocate_3d(worker, num_slots, config.memory_width, config.num_memory_rows),
        weights=allocate_3d(worker, num_slots, config.num_heads, config.num_memory_rows),
        reads=allocate_2d(worker, num_slots, config.read_size),
        hidden=allocate_3d(worker, config.num_layers, num_slots, config.hidden_size),
        cell_state=allocate_3d(worker, config.num_layers, num_slots, config.hidden_size),
    )


@device_function
def load_slot(config: NTMConfig, state: GroupState, slot: int, source: StateArgument, sequence: int) -> None:
    """A null member of ``source`` reads as zeros."""
    num_memory_rows, memory_width = config.num_memory_rows, config.memory_width
    if is_present(source.memory):
        transpose_matrix(state.memory[slot], source.memory[sequence], num_memory_rows, memory_width)
    else:
        copy_matrix(state.memory[slot], source.memory[sequence], memory_width, num_memory_rows)
    copy_matrix(state.weights[slot], source.weights[sequence], config.num_heads, num_memory_rows)
    reads = add_leading_axis(state.reads[slot], memory_width)
    copy_matrix(reads, source.reads[sequence], config.num_read_heads, memory_width)
    hidden, cell_state = select_column(state.hidden, slot), select_column(state.cell_state, slot)
    copy_matrix(hidden, source.hidden[sequence], config.num_layers, config.hidden_size)
    copy_matrix(cell_state, source.cell[sequence], config.num_layers, config.hidden_size)


@device_function
def store_slot(config: NTMConfig, state: GroupState, slot: int, target: StateArgument, sequence: int) -> None:
    num_memory_rows, memory_width = config.num_memory_rows, config.memory_width
    transpose_matrix(target.memory[sequence], state.memory[slot], memory_width, num_memory_rows)
    copy_matrix(target.weights[sequence], state.weights[slot], config.num_heads, num_memory_rows)
    reads = add_leading_axis(state.reads[slot], memory_width)
    copy_matrix(target.reads[sequence], reads, config.num_read_heads, memory_width)
    hidden, cell_state = select_column(state.hidden, slot), select_column(state.cell_state, slot)
    cell = CELL_SPECS[config.cell_type]
    if cell.is_recurrent:
        copy_matrix(target.hidden[sequence], hidden, config.num_layers, config.hidden_size)
    if cell.has_cell_state:
        copy_matrix(target.cell[sequence], cell_state, config.num_layers, config.hidden_size)


@inline_function
def zero_slot(config: NTMConfig, state: GroupState, slot: int) -> None:
    null = make_null_view(state.memory)
    load_slot(config, state, slot, NTMKernelState(null, null, null, null, null), 0)


@inline_function
def accumulate_slot(config: NTMConfig, state: GroupState, target: int, source: int) -> None:
    """Adds slot ``source`` to slot ``target``."""
    accumulate_matrix(state.memory[target], state.memory[source], config.memory_width, config.num_memory_rows)
    accumulate_matrix(state.weights[target], state.weights[source], config.num_heads, config.num_memory_rows)
    accumulate_matrix(slice_rows(state.reads, target), slice_rows(state.reads, source), 1, config.read_size)
    for layers in (state.hidden, state.cell_state):
        target_rows, source_rows = select_column(layers, target), select_column(layers, source)
        accumulate_matrix(target_rows, source_rows, config.num_layers, config.hidden_size)
