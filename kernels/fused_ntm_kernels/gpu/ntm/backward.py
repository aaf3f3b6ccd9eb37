"""The NTM's backward kernel: all steps in one launch, with a CTA for each block of sequences.

From the last checkpoint to the first, a CTA recomputes the steps that follow the checkpoint into the slots
of its workspace, and then backpropagates through them. ``grads.initial_state`` holds the state's running
gradient.
"""

import triton
import triton.language as tl
from torch import Tensor

from fused_ntm_kernels.gpu.memory.content import (
    ContentViews,
    compute_cosine_similarity_backward,
    compute_query_backward,
)
from fused_ntm_kernels.gpu.memory.location import address_by_location_backward
from fused_ntm_kernels.gpu.memory.read_write import read_memory_backward, write_memory_backward
from fused_ntm_kernels.gpu.ntm.config import NUM_WARPS, make_config, partition_batch
from fused_ntm_kernels.gpu.ntm.controller import run_controller_step_backward
from fused_ntm_kernels.gpu.ntm.heads import (
    compute_head_parameters_backward,
    compute_shift_weights_backward,
    get_head_views,
    get_location_views,
)
from fused_ntm_kernels.gpu.ntm.matmul import load_resident_tiles
from fused_ntm_kernels.gpu.ntm.recompute import get_saved_heads, recompute_interval, recompute_location
from fused_ntm_kernels.gpu.ntm.state import (
    ALL_BATCHED,
    EPS,
    RUNTIME_ARGUMENTS,
    accumulate_and_zero,
    copy_rows,
    count_active_sequences,
    get_batch_index,
    get_batched_bits,
    get_head_rows,
    get_row,
    get_sequence_range,
    get_weight_views,
    load_first_tile,
    load_memory_tile,
    load_next_tile,
    make_opaque,
    prevent_hoisting,
    select_state,
    store_memory_tile,
    update_tile,
)
from fused_ntm_kernels.gpu.primitives.tiling import make_dense_view, store_vectors
from fused_ntm_kernels.gpu.runtime.launch import get_max_register_options, launch_kernel
from fused_ntm_kernels.interface import (
    NTMGradients,
    NTMHistory,
    NTMKernelState,
    NTMSavedTensors,
    NTMShape,
    NTMWeights,
    SequenceMetadata,
)


@triton.jit
def _read_and_write_backward(
    grad_tile: tl.tensor,
    grad_features: tl.tensor,
    grad_state: tl.tuple,
    weights: tl.tensor,
    workspace: tl.tensor,
    first_slot: tl.tensor,
    grad_workspace: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Stores the gradients of the weights, erase and add. Returns the memory's, if it stays in registers."""
    TILING: tl.constexpr = CONFIG.writing
    READING: tl.constexpr = CONFIG.reading
    memory = workspace + CONFIG.backward.memory + tl.cast(first_slot, tl.int64) * CONFIG.state_sizes[0]
    tile = load_memory_tile(memory, 0, 0, TILING)
    grad_tile = load_first_tile(grad_tile, grad_state.memory, TILING)
    for counter in range(active_count):
        sequence = get_batch_index(counter, CONFIG)
        heads = get_saved_heads(workspace, first_slot + sequence, CONFIG)
        grad_parameters = grad_workspace + CONFIG.gradients.parameters
        grad_heads = get_head_views(grad_parameters, sequence, CONFIG.block_batch, CONFIG)
        read_weights, write_weights = get_weight_views(weights, sequence, CONFIG)
        grad_weights = get_weight_views(grad_workspace + CONFIG.gradients.weights, sequence, CONFIG)
        grad_output = grad_features + sequence * (CONFIG.hidden_size + CONFIG.state_sizes[2])
        grad_reads = (
            make_dense_view(grad_output + CONFIG.hidden_size, 0, READING.num_heads, TILING.width),
            make_dense_view(grad_state.reads, sequence, READING.num_heads, TILING.width),
        )
        grad_erase = tl.full((TILING.block_heads, TILING.block_width), 0, tile.dtype)
        grad_add = grad_erase
        for row_start in range(0, TILING.num_rows, TILING.block_rows):
            next_tile = load_next_tile(tile, memory, sequence, row_start, active_count, TILING)
            grad_tile, grad_erase, grad_add = write_memory_backward(
                grad_tile,
                tile,
                row_start,
                write_weights,
                heads.erase,
                heads.add,
                grad_weights[1],
                grad_erase,
                grad_add,
                TILING,
            )
            next_grad_tile = load_next_tile(
                grad_tile, grad_state.memory, sequence, row_start, active_count, TILING
            )
            grad_tile = read_memory_backward(
                grad_reads, tile, row_start, read_weights, grad_weights[0], grad_tile, READING
            )
            grad_tile = update_tile(grad_tile, next_grad_tile, grad_state.memory, sequence, row_start, TILING)
            tile = next_tile
        store_vectors(grad_heads.erase, grad_erase, TILING)
        store_vectors(grad_heads.add, grad_add, TILING)
    return grad_tile


@triton.jit
def _address_by_location_backward(
    weights: tl.tensor,
    grad_traced: tl.tensor,
    grad_previous: tl.tensor,
    workspace: tl.tensor,
    first_slot: tl.tensor,
    grad_workspace: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """``grad_previous`` holds the weights' gradient from later steps, and gets the previous weights'."""
    TILING: tl.constexpr = CONFIG.location
    H: tl.constexpr = CONFIG.addressing.num_heads
    N: tl.constexpr = TILING.num_rows
    heads = get_saved_heads(workspace, first_slot, CONFIG)
    grad_heads = get_head_views(grad_workspace + CONFIG.gradients.parameters, 0, CONFIG.block_batch, CONFIG)
    shift_weights = workspace + CONFIG.backward.shift_weights + first_slot * (H * TILING.num_shifts)
    grad_shift_weights = grad_workspace + CONFIG.gradients.shift_weights
    slot_weights = workspace + tl.cast(first_slot, tl.int64) * (H * N)
    for counter in range(0, active_count * H, TILING.num_heads):
        first_head = get_batch_index(counter, CONFIG)
        head_range = first_head, active_count * H
        grad_running = get_head_rows(grad_previous, *head_range, N)
        grad_weights = get_head_rows(grad_workspace + CONFIG.gradients.weights, *head_range, N), grad_running
        if grad_traced is not None:
            grad_weights += (get_head_rows(grad_traced, *head_range, N),)
        address_by_location_backward(
            grad_weights,
            (
                get_head_rows(slot_weights + CONFIG.backward.content_weights, *head_range, N),
                get_head_rows(slot_weights + CONFIG.backward.shifted_weights, *head_range, N),
                get_head_rows(weights, *head_range, N),
            ),
            get_location_views(
                heads, shift_weights, slot_weights + CONFIG.backward.previous_weights, *head_range, TILING
            ),
            get_head_rows(grad_workspace + CONFIG.gradients.shifted, *head_range, N),
            get_head_rows(grad_workspace + CONFIG.gradients.logits, *head_range, N),
            get_location_views(grad_heads, grad_shift_weights, grad_previous, *head_range, TILING),
            TILING,
        )
    tl.debug_barrier()
    compute_shift_weights_backward(
        grad_shift_weights, shift_weights, grad_heads.shift[0], active_count * H, TILING
    )


@triton.jit
def _address_by_content_backward(
    grad_tile: tl.tensor,
    grad_memory: tl.tensor,
    workspace: tl.tensor,
    first_slot: tl.tensor,
    grad_workspace: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Stores the gradients of the keys and betas. Returns the memory's, if it stays in registers."""
    TILING: tl.constexpr = CONFIG.addressing
    memory = workspace + CONFIG.backward.memory + tl.cast(first_slot, tl.int64) * CONFIG.state_sizes[0]
    tile = load_memory_tile(memory, 0, 0, TILING)
    for counter in range(active_count):
        sequence = get_batch_index(counter, CONFIG)
        heads = get_saved_heads(workspace, first_slot + sequence, CONFIG)
        grad_parameters = grad_workspace + CONFIG.gradients.parameters
        grad_heads = get_head_views(grad_parameters, sequence, CONFIG.block_batch, CONFIG)
        index = tl.cast(sequence, tl.int64)
        grad_logits = make_dense_view(
            grad_workspace + CONFIG.gradients.logits, index, TILING.num_heads, TILING.num_rows
        )
        content = ContentViews(heads.key, heads.beta)
        grad_queries = tl.full((TILING.block_heads, TILING.block_width), 0, tile.dtype)
        for row_start in range(0, TILING.num_rows, TILING.block_rows):
            next_tile = load_next_tile(tile, memory, sequence, row_start, active_count, TILING)
            if TILING.streamed:
                grad_tile = load_memory_tile(grad_memory, sequence, row_start, TILING)
            grad_content_tile, grad_queries = compute_cosine_similarity_backward(
                grad_logits, tile, row_start, content, EPS, grad_queries, TILING
            )
            grad_tile = update_tile(
                grad_tile + grad_content_tile, grad_tile, grad_memory, sequence, row_start, TILING
            )
            tile = next_tile
        compute_query_backward(
            grad_queries, content, EPS, ContentViews(grad_heads.key, grad_heads.beta), TILING
        )
    return grad_tile


@triton.jit
def _reset_state_backward(
    grad_tile: tl.tensor, grads: tl.tuple, sequence: tl.tensor, workspace: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Moves the running gradient of ``sequence`` to its reset state, so that earlier steps get none."""
    TILING: tl.constexpr = CONFIG.addressing
    source = select_state(grads.initial_state, ALL_BATCHED, sequence, workspace, CONFIG)
    target = select_state(grads.reset_state, ALL_BATCHED, sequence, workspace, CONFIG)
    if not TILING.streamed:
        store_memory_tile(source.memory, 0, 0, grad_tile, TILING)
        tl.debug_barrier()
    for index in tl.static_range(len(CONFIG.state_sizes)):
        accumulate_and_zero(source[index], target[index], CONFIG.state_sizes[index])
    tl.debug_barrier()
    return tl.full(grad_tile.shape, 0, grad_tile.dtype)


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def ntm_backward_kernel(
    workspace: tl.tensor,
    weights: tl.tuple,
    initial_state: tl.tuple,
    reset_state: tl.tuple,
    history: tl.tuple,
    saved: tl.tuple,
    grad_features: tl.tensor,
    grad_final_state: tl.tuple,
    grad_history: tl.tuple,
    grads: tl.tuple,
    max_length: tl.tensor,
    batch_size: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    checkpoint_offsets: tl.tensor,
    reset: tl.tensor,
    num_tokens: tl.tensor,
    sequences_per_cta: tl.tensor,
    initial_batched: tl.tensor,
    reset_batched: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    TILING: tl.constexpr = CONFIG.addressing
    WEIGHT_SIZE: tl.constexpr = CONFIG.state_sizes[1]
    C: tl.constexpr = CONFIG.columns.size
    HIDDEN: tl.constexpr = CONFIG.backward_matmuls.hidden
    program = tl.program_id(0).to(tl.int64)
    first_sequence, sequence_count = get_sequence_range(batch_size, sequences_per_cta, CONFIG)
    workspace += program * (CONFIG.backward.size + CONFIG.gradients.size)
    if lengths is not None:
        max_length = tl.load(lengths + first_sequence).to(tl.int32)

    grad_state = select_state(grads.initial_state, ALL_BATCHED, first_sequence, workspace, CONFIG)
    for index in tl.static_range(len(CONFIG.state_sizes)):
        offset = first_sequence * CONFIG.state_sizes[index]
        source = None if grad_final_state[index] is None else grad_final_state[index] + offset
        copy_rows(source, grad_state[index], sequence_count, CONFIG.state_sizes[index])
        if reset is not None:
            copy_rows(None, grads.reset_state[index] + offset, sequence_count, CONFIG.state_sizes[index])
    if CONFIG.block_batch > 1:  # `recompute_location` also takes the slots that no sequence fills
        copy_rows(
            None, workspace + CONFIG.backward.parameters, 1, CONFIG.backward.size - CONFIG.backward.parameters
        )
    tl.debug_barrier()
    grad_tile = load_memory_tile(grad_state.memory, 0, 0, TILING)
    resident_weights = load_resident_tiles(weights.hidden[0], HIDDEN) if HIDDEN.resident_tiles else ()

    interval_count = tl.cdiv(max_length, CONFIG.checkpoint_interval)
    for intervals_done in tl.range(interval_count, disable_licm=True):
        interval = interval_count - 1 - make_opaque(intervals_done)
        first_step = interval * CONFIG.checkpoint_interval
        step_count = tl.minimum(max_length - first_step, CONFIG.checkpoint_interval)
        recompute_interval(
            interval,
            (initial_state, reset_state, initial_batched, reset_batched),
            history,
            saved.checkpoints,
            SequenceMetadata(max_length, batch_size, offsets, lengths, checkpoint_offsets, reset),
            first_sequence,
            sequence_count,
            workspace,
            CONFIG,
        )
        recompute_location(step_count * CONFIG.block_batch, workspace, CONFIG)
        for steps_done in tl.range(step_count, disable_licm=CONFIG.disable_licm):
            step = first_step + step_count - 1 - make_opaque(steps_done)
            row = get_row(offsets, step, batch_size, first_sequence)
            active_count = count_active_sequences(offsets, step, first_sequence, sequence_count, CONFIG)
            slot = (step - first_step) * CONFIG.block_batch
            workspace = prevent_hoisting(workspace, step)
            grad_state = NTMKernelState(*[prevent_hoisting(pointer, step) for pointer in grad_state])
            grad_workspace = workspace + CONFIG.backward.size
            grad_output = grad_features + row * (CONFIG.hidden_size + CONFIG.state_sizes[2])
            grad_traced_weights = (
                None if grad_history.weights is None else grad_history.weights + row * WEIGHT_SIZE
            )
            grad_traced_heads = None if grad_history.heads is None else grad_history.heads + row * C

            head_weights = history.weights + row * WEIGHT_SIZE
            grad_tile = _read_and_write_backward(
                grad_tile,
                grad_output,
                grad_state,
                head_weights,
                workspace,
                slot,
                grad_workspace,
                active_count,
                CONFIG,
            )
            tl.debug_barrier()
            _address_by_location_backward(
                head_weights,
                grad_traced_weights,
                grad_state.weights,
                workspace,
                slot,
                grad_workspace,
                active_count,
                CONFIG,
            )
            grad_tile = _address_by_content_backward(
                grad_tile, grad_state.memory, workspace, slot, grad_workspace, active_count, CONFIG
            )
            tl.debug_barrier()
            compute_head_parameters_backward(
                grad_workspace + CONFIG.gradients.parameters,
                grad_traced_heads,
                history.heads + row * C,
                workspace + CONFIG.backward.parameters,
                slot,
                grads.heads + row * C,
                active_count,
                CONFIG,
            )
            tl.debug_barrier()
            run_controller_step_backward(
                weights,
                resident_weights,
                grad_output,
                grad_state,
                saved,
                grads,
                row,
                num_tokens.to(tl.int64),
                grad_workspace,
                active_count,
                CONFIG,
            )
            if reset is not None:
                for sequence in range(active_count):
                    if tl.load(reset + row + sequence):
                        grad_tile = _reset_state_backward(
                            grad_tile, grads, first_sequence + sequence, workspace, CONFIG
                        )

    if not TILING.streamed:
        store_memory_tile(grad_state.memory, 0, 0, grad_tile, TILING)


def launch_ntm_backward(
    shape: NTMShape,
    metadata: SequenceMetadata,
    weights: NTMWeights,
    initial_state: NTMKernelState,
    reset_state: NTMKernelState | None,
    history: NTMHistory,
    saved: NTMSavedTensors,
    grad_features: Tensor,
    grad_final_state: NTMKernelState,
    grad_history: NTMHistory,
    grads: NTMGradients,
    *,
    sequences_per_cta: int | None = None,
) -> None:
    """The backward pass of `launch_ntm_forward`, which documents the arguments that they share.

    Args:
        grad_features: [R, U + Hr·M].
        grad_final_state: [B, ...] for each tensor of the state. None reads as zeros.
        grad_history: [R, H, N] and [R, C]. None reads as zeros.
        grads: Gets the gradients of the gates [L, R, G·U], of the heads' preactivations [R, C], and of the
            initial and reset states.
    """
    sequences_per_cta, program_count = partition_batch(
        shape, metadata.batch_size, grad_features.device, sequences_per_cta
    )
    config = make_config(grad_features.dtype, shape, sequences_per_cta)
    # The copy aligns the first layer's matrix for vector loads.
    input_weights = tuple(matrix.contiguous() for matrix in weights.input)
    matrices = NTMWeights(
        input=input_weights,
        input_bias=(),
        hidden=tuple(weights.hidden),
        hidden_bias=(),
        heads=weights.heads,
        heads_bias=weights.heads_bias,
    )
    launch_kernel(
        ntm_backward_kernel,
        (program_count,),
        grad_features.new_empty(program_count * (config.backward.size + config.gradients.size)),
        *(
            matrices,
            initial_state,
            reset_state,
            history,
            saved,
            grad_features,
            grad_final_state,
            grad_history,
            grads,
        ),
        *(
            *metadata,
            grad_features.shape[0],
            sequences_per_cta,
            *map(get_batched_bits, (initial_state, reset_state)),
        ),
        config,
        **get_max_register_options(NUM_WARPS),
    )
