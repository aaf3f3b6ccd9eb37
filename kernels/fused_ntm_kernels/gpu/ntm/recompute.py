"""Recomputes the steps that follow a checkpoint into the slots of the backward kernel's workspace."""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.memory.content import ContentViews, compute_cosine_similarity
from fused_ntm_kernels.gpu.memory.location import store_shifted_weights
from fused_ntm_kernels.gpu.memory.read_write import write_memory
from fused_ntm_kernels.gpu.ntm.heads import (
    activate_head_parameters,
    compute_shift_weights,
    get_head_views,
    get_location_views,
    get_parameter_offsets,
)
from fused_ntm_kernels.gpu.ntm.state import (
    EPS,
    count_active_sequences,
    get_batch_index,
    get_block_size,
    get_head_rows,
    get_row,
    get_weight_views,
    load_memory_tile,
    make_opaque,
    select_state,
    store_memory_tile,
)
from fused_ntm_kernels.gpu.primitives.tiling import make_dense_view


@triton.jit
def get_saved_heads(workspace: tl.tensor, slot: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    SLOTS: tl.constexpr = CONFIG.checkpoint_interval * CONFIG.block_batch
    return get_head_views(workspace + CONFIG.backward.parameters, slot, SLOTS, CONFIG)


@triton.jit
def _recompute_heads(
    first_step: tl.tensor,
    length: tl.tensor,
    history: tl.tuple,
    initial_weights: tl.tensor,
    reset_weights: tl.tensor,
    metadata: tl.tuple,
    sequence: tl.tensor,
    first_slot: tl.tensor,
    workspace: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Stores one sequence's head parameters and previous weights, for all steps of an interval at once."""
    COLUMNS: tl.constexpr = CONFIG.columns
    WEIGHT_SIZE: tl.constexpr = CONFIG.state_sizes[1]
    SLOTS: tl.constexpr = CONFIG.checkpoint_interval * CONFIG.block_batch
    BLOCK: tl.constexpr = get_block_size(COLUMNS.size, 128)
    WEIGHT_BLOCK: tl.constexpr = get_block_size(WEIGHT_SIZE, 128)
    indices = tl.arange(0, CONFIG.checkpoint_interval)[:, None]
    slots = first_slot + indices * CONFIG.block_batch
    step = tl.minimum(first_step + indices, length - 1)  # slots past the sequence's end repeat its last step
    rows = get_row(metadata.offsets, step, metadata.batch_size, sequence)
    previous_rows = get_row(metadata.offsets, tl.maximum(step - 1, 0), metadata.batch_size, sequence)
    for column_start in range(0, WEIGHT_SIZE, WEIGHT_BLOCK):
        columns = column_start + tl.arange(0, WEIGHT_BLOCK)[None, :]
        mask = columns < WEIGHT_SIZE
        previous = tl.load(history.weights + (previous_rows * WEIGHT_SIZE + columns), mask, 0)
        previous = tl.where(step == 0, tl.load(initial_weights + (step * 0 + columns), mask, 0), previous)
        if metadata.reset is not None:
            reset_tile = tl.load(reset_weights + (step * 0 + columns), mask, 0)
            previous = tl.where(tl.load(metadata.reset + rows), reset_tile, previous)
        offsets = slots.to(tl.int64) * WEIGHT_SIZE + columns
        tl.store(workspace + CONFIG.backward.previous_weights + offsets, previous, mask)
    for column_start in range(0, COLUMNS.size, BLOCK):
        columns = column_start + tl.arange(0, BLOCK)[None, :]
        mask = columns < COLUMNS.size
        preactivations = tl.load(history.heads + (rows * COLUMNS.size + columns), mask, 0)
        offsets = get_parameter_offsets(slots, columns, SLOTS, COLUMNS)
        pointers = workspace + CONFIG.backward.parameters + offsets
        tl.store(pointers, activate_head_parameters(preactivations, columns, COLUMNS), mask)


@triton.jit
def _recompute_memory(
    first_step: tl.tensor,
    length: tl.tensor,
    checkpoint: tl.tensor,
    history: tl.tuple,
    reset_memory: tl.tensor,
    metadata: tl.tuple,
    sequence: tl.tensor,
    first_slot: tl.tensor,
    workspace: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Stores one sequence's memory and content logits at each step of an interval."""
    TILING: tl.constexpr = CONFIG.addressing
    WRITING: tl.constexpr = CONFIG.writing
    for row_start in range(0, TILING.num_rows, TILING.block_rows):
        tile = load_memory_tile(checkpoint, 0, row_start, TILING)
        for counter in range(tl.minimum(length - first_step, CONFIG.checkpoint_interval)):
            index = make_opaque(counter)
            row = get_row(metadata.offsets, first_step + index, metadata.batch_size, sequence)
            if metadata.reset is not None and tl.load(metadata.reset + row):
                tile = load_memory_tile(reset_memory, 0, row_start, TILING)
            slot = first_slot + index * CONFIG.block_batch
            heads = get_saved_heads(workspace, slot, CONFIG)
            logits = make_dense_view(
                workspace + CONFIG.backward.content_weights,
                tl.cast(slot, tl.int64),
                TILING.num_heads,
                TILING.num_rows,
            )
            store_memory_tile(workspace + CONFIG.backward.memory, slot, row_start, tile, TILING)
            compute_cosine_similarity(
                tile, row_start, ContentViews(heads.key, heads.beta), EPS, logits, TILING
            )
            write_weights = get_weight_views(history.weights, row, CONFIG)[1]
            tile = write_memory(tile, row_start, write_weights, heads.erase, heads.add, WRITING)


@triton.jit
def recompute_location(slot_count: tl.tensor, workspace: tl.tensor, CONFIG: tl.constexpr) -> None:
    """Stores the shift, content and shifted weights of the first ``slot_count`` slots, all at once."""
    TILING: tl.constexpr = CONFIG.recomputed_location
    heads, head_count = get_saved_heads(workspace, 0, CONFIG), slot_count * CONFIG.addressing.num_heads
    shift_weights = workspace + CONFIG.backward.shift_weights
    previous = workspace + CONFIG.backward.previous_weights
    compute_shift_weights(heads.shift[0], shift_weights, head_count, TILING)
    tl.debug_barrier()
    for counter in range(0, head_count, TILING.num_heads):
        first_head = get_batch_index(counter, CONFIG)
        store_shifted_weights(
            get_head_rows(
                workspace + CONFIG.backward.content_weights, first_head, head_count, TILING.num_rows
            ),
            get_location_views(heads, shift_weights, previous, first_head, head_count, TILING),
            get_head_rows(
                workspace + CONFIG.backward.shifted_weights, first_head, head_count, TILING.num_rows
            ),
            TILING,
        )
    tl.debug_barrier()


@triton.jit
def recompute_interval(
    interval: tl.tensor,
    states: tl.tuple,
    history: tl.tuple,
    checkpoints: tl.tensor,
    metadata: tl.tuple,
    first_sequence: tl.tensor,
    sequence_count: tl.tensor,
    workspace: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Recomputes the head parameters, memories and logits of the steps that follow checkpoint ``interval``.

    ``states`` holds the initial state, the reset state, and the `get_batched_bits` of each.
    """
    first_step = interval * CONFIG.checkpoint_interval
    active_count = count_active_sequences(
        metadata.offsets, first_step, first_sequence, sequence_count, CONFIG
    )
    for counter in range(active_count):
        index = get_batch_index(counter, CONFIG)
        sequence = first_sequence + index
        length = (
            metadata.max_length
            if metadata.lengths is None
            else tl.load(metadata.lengths + sequence).to(tl.int32)
        )
        initial_state = select_state(states[0], states[2], sequence, workspace, CONFIG)
        reset_state = (
            initial_state
            if metadata.reset is None
            else select_state(states[1], states[3], sequence, workspace, CONFIG)
        )
        _recompute_heads(
            first_step,
            length,
            history,
            initial_state.weights,
            reset_state.weights,
            metadata,
            sequence,
            index,
            workspace,
            CONFIG,
        )
        tl.debug_barrier()
        checkpoint = (
            get_row(metadata.checkpoint_offsets, interval, metadata.batch_size, sequence)
            * CONFIG.checkpoint_size
        )
        _recompute_memory(
            first_step,
            length,
            checkpoints + checkpoint,
            history,
            reset_state.memory,
            metadata,
            sequence,
            index,
            workspace,
            CONFIG,
        )
