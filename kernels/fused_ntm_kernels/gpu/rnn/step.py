"""What all LSTM and GRU kernels share: the packed rows of a step, and its loads and stores.

A program takes a *block* of sequences in one direction. Its steps count from 0 in the order that forward
runs them.

Optional arguments are switched by the bits of ``flags`` and not by None, and an absent one is a null
pointer. So every call of a layer uses one binary, and `fused-ntm tune` can check all options on it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.cells.dispatch import load_gates, store_gates
from fused_ntm_kernels.gpu.primitives.numerics import round_operand

# The bits of ``flags``.
IS_PACKED = tl.constexpr(1 << 0)
HAS_RESET = tl.constexpr(1 << 1)
HAS_BIAS = tl.constexpr(1 << 2)
IS_BIDIRECTIONAL = tl.constexpr(1 << 3)
HAS_HIDDEN = tl.constexpr(1 << 4)  # in the initial state; in backward, in the final state's gradient
HAS_CELL_STATE = tl.constexpr(1 << 5)  # likewise
SAVES_FOR_BACKWARD = tl.constexpr(1 << 6)

# The kernels' integer parameters, for `do_not_specialize`. Triton silently ignores a name that matches none.
RUNTIME_ARGUMENTS = [
    "max_length",
    "batch_size",
    "flags",
    "first_block",
    "num_tokens",
    "max_poll_count",
    "stage",
    "end_stage",
]


class SequenceBlock(NamedTuple):
    sequences: tl.tensor  # their indices in the batch
    lengths: tl.tensor  # 0 past the end of the batch
    max_length: tl.tensor
    batch_size: tl.tensor
    direction: tl.tensor
    direction_count: tl.tensor
    offsets: tl.tensor  # as in `SequenceMetadata`
    reset: tl.tensor
    flags: tl.tensor


@triton.jit
def load_sequence_block(
    index: tl.tensor,
    tile_rows: tl.tensor,
    metadata: tl.tuple,
    max_length: tl.tensor,
    batch_size: tl.tensor,
    flags: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Block ``index``, where the directions alternate. ``metadata`` is the offsets, lengths and resets.

    ``tile_rows`` says which of the block's sequences each element of a tile belongs to.
    """
    offsets, lengths, reset = metadata
    direction_count, is_packed = 1 + (flags & IS_BIDIRECTIONAL != 0), flags & IS_PACKED != 0
    first_sequence = (index // direction_count).to(tl.int64) * CONFIG.block_batch
    sequences = first_sequence + tile_rows
    in_batch = sequences < batch_size
    sequence_lengths = tl.where(in_batch, tl.load(lengths + sequences, in_batch & is_packed, max_length), 0)
    block_length = tl.load(lengths + first_sequence, is_packed, max_length)
    return SequenceBlock(
        sequences,
        sequence_lengths.to(max_length.dtype),
        block_length.to(max_length.dtype),
        batch_size,
        index % direction_count,
        direction_count,
        offsets,
        reset,
        flags,
    )


@triton.jit
def has_flag(block: tl.tuple, FLAG: tl.constexpr) -> tl.tensor:
    return block.flags & FLAG != 0


@triton.jit
def get_state_rows(block: tl.tuple) -> tl.tuple:
    """The block's rows in a [D, B, ...] state, and which of them exist."""
    rows = block.direction.to(tl.int64) * block.batch_size + block.sequences
    return rows, block.sequences < block.batch_size


@triton.jit
def get_step_rows(block: tl.tuple, step: tl.tensor) -> tl.tuple:
    """A step's rows in an [R, D, ...] tensor, and which sequences have it. ``step`` may be out of range."""
    time_index = tl.where(block.direction == 0, step, block.max_length - 1 - step)
    in_range = (step >= 0) & (step < block.max_length)
    first_row = tl.load(
        block.offsets + time_index,
        in_range & has_flag(block, IS_PACKED),
        time_index.to(tl.int64) * block.batch_size,
    )
    rows = (first_row + block.sequences) * block.direction_count + block.direction
    return rows, in_range & (time_index < block.lengths)


@triton.jit
def load_reset(block: tl.tuple, rows: tl.tensor, active: tl.tensor) -> tl.tensor:
    """Nonzero where an active sequence starts this step from zeros."""
    return tl.load(block.reset + rows, active & has_flag(block, HAS_RESET), 0)


@triton.jit
def select_direction(block: tl.tuple, pair: tl.tuple) -> tl.tensor:
    return tl.where(block.direction == 0, pair[0], pair[1])


@triton.jit
def make_operand(tile: tl.tensor, weights: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """``tile``, rounded for a matmul with the matrix that ``weights`` points into."""
    PRECISION: tl.constexpr = CONFIG.input_precision
    return round_operand(tile, weights.dtype.element_ty, PRECISION)


@triton.jit
def load_bias(
    block: tl.tuple, biases: tl.tuple, unit_indices: tl.tensor, zeros: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """b_hh for each gate, with the shape and dtype of ``zeros``."""
    pointers, mask = select_direction(block, biases) + unit_indices, unit_indices < CONFIG.hidden_size
    gates = load_gates(pointers, CONFIG.hidden_size, mask & has_flag(block, HAS_BIAS), CONFIG.cell.gate_count)
    return [zeros + gate.to(zeros.dtype) for gate in gates]


@triton.jit
def get_gate_offsets(rows: tl.tensor, unit_indices: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return rows * (CONFIG.cell.gate_count * CONFIG.hidden_size) + unit_indices


@triton.jit
def store_saved(
    saved: tl.tuple,
    activated_gates: tl.tuple,
    cell_intermediate: tl.tensor,
    rows: tl.tensor,
    unit_indices: tl.tensor,
    mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    pointers = saved.gates + get_gate_offsets(rows, unit_indices, CONFIG)
    store_gates(pointers, CONFIG.hidden_size, mask, activated_gates)
    tl.store(saved.cell_intermediate + rows * CONFIG.hidden_size + unit_indices, cell_intermediate, mask)


@triton.jit
def load_saved(
    saved: tl.tuple, rows: tl.tensor, unit_indices: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The ``activated_gates``, ``cell_intermediate`` and ``previous_state`` of `apply_cell_backward`."""
    offsets = rows * CONFIG.hidden_size + unit_indices
    cell_intermediate = tl.load(saved.cell_intermediate + offsets, mask, 0)
    previous_state = (
        cell_intermediate if CONFIG.cell.has_cell_state else tl.load(saved.previous_hidden + offsets, mask, 0)
    )
    pointers = saved.gates + get_gate_offsets(rows, unit_indices, CONFIG)
    return (
        load_gates(pointers, CONFIG.hidden_size, mask, CONFIG.cell.gate_count),
        cell_intermediate,
        previous_state,
    )


@triton.jit
def store_gate_gradients(
    grads: tl.tuple,
    grad_input_gates: tl.tuple,
    grad_hidden_gates: tl.tuple,
    rows: tl.tensor,
    unit_indices: tl.tensor,
    mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    offsets = get_gate_offsets(rows, unit_indices, CONFIG)
    store_gates(grads.hidden_gates + offsets, CONFIG.hidden_size, mask, grad_hidden_gates)
    if CONFIG.cell.has_separate_hidden_gates:
        store_gates(grads.input_gates + offsets, CONFIG.hidden_size, mask, grad_input_gates)
