"""What the forward and backward kernels share: the rows of a CTA's sequences, and their state.

A CTA owns up to ``CONFIG.block_batch`` consecutive sequences. They are sorted by length, so those that are
active at a step are the first ``active_count``, and their rows are consecutive.
"""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.primitives.tiling import (
    load_tile,
    make_dense_view,
    make_memory_tile,
    store_tile,
    sync_replicas,
)
from fused_ntm_kernels.interface import NTMKernelState, SequenceMetadata

EPS = tl.constexpr(1e-8)
ALL_BATCHED = tl.constexpr(0b11111)
COPY_BLOCK = tl.constexpr(2048)

# The parameters that vary with T and B, for `do_not_specialize`. Triton silently ignores a name that matches
# no parameter, and then recompiles for new values.
RUNTIME_ARGUMENTS = [
    *SequenceMetadata._fields,
    "num_tokens",
    "sequences_per_cta",
    "initial_batched",
    "reset_batched",
]


def get_batched_bits(state: NTMKernelState | None) -> int:
    """A bit for each tensor of ``state`` that has a batch axis."""
    return sum(1 << bit for bit, tensor in enumerate(state or ()) if tensor is not None and tensor.dim() == 3)


@triton.constexpr_function
def get_block_size(size: int, limit: int) -> int:
    return min(triton.next_power_of_2(size), limit)


@triton.jit
def make_opaque(index: tl.tensor) -> tl.tensor:
    """The loop counter ``index``, in a form that LLVM's strength reduction does not follow.

    That pass would keep a 64-bit pointer in registers for each load in the loop, and they would spill.
    """
    return index ^ tl.program_id(1)  # the grid is 1-D


@triton.jit
def prevent_hoisting(pointer: tl.tensor, step: tl.tensor) -> tl.tensor:
    """``pointer``, as if it depended on ``step``. Addresses hoisted out of the time loop would spill."""
    return pointer + (step & tl.program_id(1)) * 32  # the factor keeps the known alignment


@triton.jit
def get_batch_index(index: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The counter of a loop over the CTA's sequences or heads, made opaque if there are several sequences."""
    return make_opaque(index) if CONFIG.block_batch > 1 else index


@triton.jit
def get_row(table: tl.tensor, index: tl.tensor, batch_size: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """The row of a step, or the index of a checkpoint, by the rule of `SequenceMetadata`."""
    return (tl.cast(index, tl.int64) * batch_size if table is None else tl.load(table + index)) + sequence


@triton.jit
def get_sequence_range(batch_size: tl.tensor, sequences_per_cta: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """This CTA's first sequence, and its number of sequences."""
    if CONFIG.block_batch == 1:
        return tl.program_id(0).to(tl.int64), 1
    else:
        first_sequence = tl.program_id(0).to(tl.int64) * sequences_per_cta
        return first_sequence, tl.minimum(batch_size - first_sequence, sequences_per_cta).to(tl.int32)


@triton.jit
def count_active_sequences(
    offsets: tl.tensor,
    step: tl.tensor,
    first_sequence: tl.tensor,
    sequence_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The number of this CTA's sequences that have ``step``, which its first sequence must have."""
    if offsets is None or CONFIG.block_batch == 1:
        return sequence_count
    else:
        step_batch_size = tl.load(offsets + step + 1) - tl.load(offsets + step)
        return tl.minimum(step_batch_size - first_sequence, sequence_count).to(tl.int32)


@triton.jit
def make_feature_tile(
    column_start: tl.tensor, active_count: tl.tensor, SIZE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Sequences, columns and mask of the tile of an [active_count, SIZE] matrix from ``column_start``."""
    sequences = tl.arange(0, CONFIG.block_batch)[:, None]
    columns = column_start + tl.arange(0, get_block_size(SIZE, CONFIG.block_features))[None, :]
    return sequences, columns, (sequences < active_count) & (columns < SIZE)


@triton.jit
def _offset_pointer(
    pointer: tl.tensor, default: tl.tensor, index: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return default if pointer is None else pointer + tl.cast(index, tl.int64) * SIZE


@triton.jit
def select_state(
    state: tl.tuple, batched_bits: tl.tensor, sequence: tl.tensor, default: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The pointers to the state of ``sequence``, for the result of `get_batched_bits`.

    The pointer ``default`` replaces any that is None.
    """
    HIDDEN_SIZE: tl.constexpr = CONFIG.num_layers * CONFIG.hidden_size
    return NTMKernelState(
        _offset_pointer(state.memory, default, sequence * (batched_bits & 1), CONFIG.state_sizes[0]),
        _offset_pointer(state.weights, default, sequence * (batched_bits >> 1 & 1), CONFIG.state_sizes[1]),
        _offset_pointer(state.reads, default, sequence * (batched_bits >> 2 & 1), CONFIG.state_sizes[2]),
        _offset_pointer(state.hidden, default, sequence * (batched_bits >> 3 & 1), HIDDEN_SIZE),
        _offset_pointer(state.cell, default, sequence * (batched_bits >> 4 & 1), HIDDEN_SIZE),
    )


@triton.jit
def copy_rows(source: tl.tensor, target: tl.tensor, row_count: tl.tensor, SIZE: tl.constexpr) -> None:
    """Copies a contiguous [row_count, SIZE] matrix. A ``source`` of None reads as zeros."""
    BLOCK: tl.constexpr = get_block_size(SIZE, COPY_BLOCK)
    for row in range(row_count):
        for column_start in range(0, SIZE, BLOCK):
            columns = column_start + tl.arange(0, BLOCK)
            offsets, mask = tl.cast(row, tl.int64) * SIZE + columns, columns < SIZE
            tl.store(target + offsets, 0 if source is None else tl.load(source + offsets, mask, 0), mask)


@triton.jit
def copy_features(
    source: tl.tensor, target: tl.tensor, active_count: tl.tensor, SIZE: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """The same as `copy_rows` for the CTA's sequences at once."""
    for column_start in range(0, SIZE, CONFIG.block_features):
        sequences, columns, mask = make_feature_tile(column_start, active_count, SIZE, CONFIG)
        offsets = sequences.to(tl.int64) * SIZE + columns
        tl.store(target + offsets, tl.load(source + offsets, mask, 0), mask)


@triton.jit
def accumulate_and_zero(source: tl.tensor, target: tl.tensor, SIZE: tl.constexpr) -> None:
    """Adds ``source`` to ``target``, and sets ``source`` to zero."""
    BLOCK: tl.constexpr = get_block_size(SIZE, COPY_BLOCK)
    for column_start in range(0, SIZE, BLOCK):
        offsets = column_start + tl.arange(0, BLOCK)
        mask = offsets < SIZE
        total = tl.load(source + offsets, mask, 0) + tl.load(target + offsets, mask, 0)
        tl.debug_barrier()
        tl.store(target + offsets, total, mask)
        tl.store(source + offsets, 0, mask)


@triton.jit
def get_weight_views(weights: tl.tensor, sequence: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The views of the read heads and of the write heads in ``weights[sequence]``, which is [H, N]."""
    H: tl.constexpr = CONFIG.addressing.num_heads
    N: tl.constexpr = CONFIG.addressing.num_rows
    sequence = tl.cast(sequence, tl.int64)
    read_weights = make_dense_view(weights, sequence, H, N)
    return read_weights, make_dense_view(weights + CONFIG.reading.num_heads * N, sequence, H, N)


@triton.jit
def get_head_rows(
    matrix: tl.tensor, first_head: tl.tensor, head_count: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The view of ``matrix[first_head:head_count]``, which has a row for each head of each sequence."""
    view = make_dense_view(matrix, tl.cast(first_head, tl.int64), 1, COLUMNS)
    return view[0], view[1], view[2], head_count - first_head


@triton.jit
def load_memory_tile(
    memory: tl.tensor, sequence: tl.tensor, row_start: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """The tile of ``memory[sequence]`` from ``row_start``."""
    view = make_dense_view(memory, tl.cast(sequence, tl.int64), TILING.num_rows, TILING.width)
    return load_tile(view, *make_memory_tile(row_start, TILING))


@triton.jit
def store_memory_tile(
    memory: tl.tensor, sequence: tl.tensor, row_start: tl.tensor, tile: tl.tensor, TILING: tl.constexpr
) -> None:
    view = make_dense_view(memory, tl.cast(sequence, tl.int64), TILING.num_rows, TILING.width)
    store_tile(view, *make_memory_tile(row_start, TILING), tile)


# A loop over the tiles of all active sequences loads each tile an iteration ahead. A memory that is not
# streamed is one tile, which stays in registers: the next three functions then pass it through.


@triton.jit
def load_first_tile(resident_tile: tl.tensor, memory: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    return load_memory_tile(memory, 0, 0, TILING) if TILING.streamed else resident_tile


@triton.jit
def load_next_tile(
    resident_tile: tl.tensor,
    memory: tl.tensor,
    sequence: tl.tensor,
    row_start: tl.tensor,
    active_count: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """The tile after that of ``sequence`` from ``row_start``, or zeros after the last."""
    if TILING.streamed:
        is_last = row_start + TILING.block_rows >= TILING.num_rows
        sequence = tl.cast(sequence + is_last, tl.int64)
        rows, columns, mask = make_memory_tile(tl.where(is_last, 0, row_start + TILING.block_rows), TILING)
        view = make_dense_view(memory, sequence, TILING.num_rows, TILING.width)
        return load_tile(view, rows, columns, mask & (sequence < active_count))
    else:
        return resident_tile


@triton.jit
def update_tile(
    tile: tl.tensor,
    next_tile: tl.tensor,
    memory: tl.tensor,
    sequence: tl.tensor,
    row_start: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Stores the new value of a streamed ``tile`` in place. Returns the tile to continue with."""
    if TILING.streamed:
        sync_replicas(tile)
        store_memory_tile(memory, sequence, row_start, tile, TILING)
        return next_tile
    else:
        return tile
