"""The NTM's forward kernel: all steps in one launch, with a CTA for each block of sequences.

The controller and location addressing process the block's sequences together. The stages that pass over
the memory process them sequentially.
"""

from itertools import zip_longest

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_ntm_kernels.gpu.memory.content import ContentViews, compute_cosine_similarity
from fused_ntm_kernels.gpu.memory.location import address_by_location
from fused_ntm_kernels.gpu.memory.read_write import read_memory, write_memory
from fused_ntm_kernels.gpu.ntm.config import NUM_WARPS, make_config, partition_batch
from fused_ntm_kernels.gpu.ntm.controller import TransposedWeights, run_controller_step
from fused_ntm_kernels.gpu.ntm.heads import (
    compute_head_parameters,
    compute_shift_weights,
    get_head_views,
    get_location_views,
)
from fused_ntm_kernels.gpu.ntm.matmul import load_resident_tiles
from fused_ntm_kernels.gpu.ntm.state import (
    ALL_BATCHED,
    EPS,
    RUNTIME_ARGUMENTS,
    copy_features,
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
    NTMHistory,
    NTMKernelState,
    NTMSavedTensors,
    NTMShape,
    NTMWeights,
    SequenceMetadata,
)


@triton.jit
def _set_state(source: tl.tuple, state: tl.tuple, sequence: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Copies ``source`` to ``state[sequence]``, except a memory in registers. Returns its first tile."""
    TILING: tl.constexpr = CONFIG.addressing
    target = select_state(state, ALL_BATCHED, sequence, state.hidden, CONFIG)
    for index in tl.static_range(0 if TILING.streamed else 1, len(CONFIG.state_sizes)):
        copy_rows(source[index], target[index], 1, CONFIG.state_sizes[index])
    return load_memory_tile(source.memory, 0, 0, TILING)


@triton.jit
def _address_by_content(
    tile: tl.tensor,
    memory: tl.tensor,
    checkpoints: tl.tensor,
    is_checkpoint: tl.tensor,
    workspace: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Stores the logits, and the memory in ``checkpoints`` unless that is None."""
    TILING: tl.constexpr = CONFIG.addressing
    tile = load_first_tile(tile, memory, TILING)
    for counter in range(active_count):
        sequence = get_batch_index(counter, CONFIG)
        index = tl.cast(sequence, tl.int64)
        heads = get_head_views(workspace + CONFIG.forward.parameters, sequence, CONFIG.block_batch, CONFIG)
        logits = make_dense_view(workspace + CONFIG.forward.logits, index, TILING.num_heads, TILING.num_rows)
        for row_start in range(0, TILING.num_rows, TILING.block_rows):
            next_tile = load_next_tile(tile, memory, sequence, row_start, active_count, TILING)
            compute_cosine_similarity(
                tile, row_start, ContentViews(heads.key, heads.beta), EPS, logits, TILING
            )
            if checkpoints is not None and is_checkpoint:
                store_memory_tile(checkpoints + index * CONFIG.checkpoint_size, 0, row_start, tile, TILING)
            tile = next_tile


@triton.jit
def _address_by_location(
    previous: tl.tensor,
    weights: tl.tensor,
    workspace: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    TILING: tl.constexpr = CONFIG.location
    heads = get_head_views(workspace + CONFIG.forward.parameters, 0, CONFIG.block_batch, CONFIG)
    head_count = active_count * CONFIG.addressing.num_heads
    for counter in range(0, head_count, TILING.num_heads):
        first_head = get_batch_index(counter, CONFIG)
        shift_weights = workspace + CONFIG.forward.shift_weights
        location = get_location_views(heads, shift_weights, previous, first_head, head_count, TILING)
        logits = get_head_rows(workspace + CONFIG.forward.logits, first_head, head_count, TILING.num_rows)
        address_by_location(
            logits, location, get_head_rows(weights, first_head, head_count, TILING.num_rows), TILING
        )


@triton.jit
def _read_and_write(
    tile: tl.tensor,
    weights: tl.tensor,
    state: tl.tuple,
    features: tl.tensor,
    workspace: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Stores the reads in ``state`` and ``features``. Returns the new memory, if it stays in registers."""
    TILING: tl.constexpr = CONFIG.reading
    WRITING: tl.constexpr = CONFIG.writing
    tile = load_first_tile(tile, state.memory, TILING)
    for counter in range(active_count):
        sequence = get_batch_index(counter, CONFIG)
        heads = get_head_views(workspace + CONFIG.forward.parameters, sequence, CONFIG.block_batch, CONFIG)
        read_weights, write_weights = get_weight_views(weights, sequence, CONFIG)
        reads = tl.full((TILING.block_heads, TILING.block_width), 0, tile.dtype)
        for row_start in range(0, TILING.num_rows, TILING.block_rows):
            next_tile = load_next_tile(tile, state.memory, sequence, row_start, active_count, TILING)
            written = write_memory(tile, row_start, write_weights, heads.erase, heads.add, WRITING)
            reads = read_memory(tile, row_start, read_weights, reads, TILING)
            tile = update_tile(written, next_tile, state.memory, sequence, row_start, TILING)
        store_vectors(make_dense_view(state.reads, sequence, TILING.num_heads, TILING.width), reads, TILING)
        output = features + sequence * (CONFIG.hidden_size + CONFIG.state_sizes[2]) + CONFIG.hidden_size
        store_vectors(make_dense_view(output, 0, TILING.num_heads, TILING.width), reads, TILING)
    return tile


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def ntm_forward_kernel(
    workspace: tl.tensor,
    weights: tl.tuple,
    input_projection: tl.tensor,
    initial_state: tl.tuple,
    reset_state: tl.tuple,
    features: tl.tensor,
    final_state: tl.tuple,
    history: tl.tuple,
    saved: tl.tuple,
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
    LOCATION: tl.constexpr = CONFIG.location
    HIDDEN: tl.constexpr = CONFIG.forward_matmuls.hidden
    WEIGHT_SIZE: tl.constexpr = CONFIG.state_sizes[1]
    READ_SIZE: tl.constexpr = CONFIG.state_sizes[2]
    program = tl.program_id(0).to(tl.int64)
    first_sequence, sequence_count = get_sequence_range(batch_size, sequences_per_cta, CONFIG)
    workspace += program * CONFIG.forward.size
    if lengths is not None:
        max_length = tl.load(lengths + first_sequence).to(tl.int32)

    # The steps update the final state in place.
    state = select_state(final_state, ALL_BATCHED, first_sequence, workspace + CONFIG.forward.hidden, CONFIG)
    tile = tl.full((TILING.block_rows, TILING.block_width), 0, workspace.dtype.element_ty)
    for sequence in range(sequence_count):
        source = select_state(initial_state, initial_batched, first_sequence + sequence, workspace, CONFIG)
        tile = _set_state(source, state, sequence, CONFIG)
    tl.debug_barrier()
    resident_weights = load_resident_tiles(weights.gates + READ_SIZE * HIDDEN.output_size, HIDDEN)

    for counter in tl.range(max_length, disable_licm=CONFIG.disable_licm):
        step = make_opaque(counter)
        workspace = prevent_hoisting(workspace, step)
        state = NTMKernelState(*[prevent_hoisting(pointer, step) for pointer in state])
        row = get_row(offsets, step, batch_size, first_sequence)
        active_count = count_active_sequences(offsets, step, first_sequence, sequence_count, CONFIG)
        if reset is not None:
            for sequence in range(active_count):
                if tl.load(reset + row + sequence):
                    reset_source = select_state(
                        reset_state, reset_batched, first_sequence + sequence, workspace, CONFIG
                    )
                    tile = _set_state(reset_source, state, sequence, CONFIG)
            tl.debug_barrier()
        if saved is None:
            checkpoints = None
        else:
            copy_features(
                state.reads, saved.previous_reads + row * READ_SIZE, active_count, READ_SIZE, CONFIG
            )
            checkpoint = get_row(
                checkpoint_offsets, step // CONFIG.checkpoint_interval, batch_size, first_sequence
            )
            checkpoints = saved.checkpoints + checkpoint * CONFIG.checkpoint_size
        if history is None:
            preactivations, new_weights = None, workspace + CONFIG.forward.weights
        else:
            preactivations = history.heads + row * CONFIG.columns.size
            new_weights = history.weights + row * WEIGHT_SIZE
        parameters = workspace + CONFIG.forward.parameters
        output = features + row * (CONFIG.hidden_size + READ_SIZE)

        run_controller_step(
            weights,
            resident_weights,
            input_projection,
            state,
            output,
            saved,
            row,
            num_tokens.to(tl.int64),
            workspace,
            active_count,
            CONFIG,
        )
        compute_head_parameters(
            workspace + CONFIG.forward.head_sums, preactivations, parameters, active_count, CONFIG
        )
        tl.debug_barrier()
        shift_logits = parameters + CONFIG.block_batch * CONFIG.columns.shift
        compute_shift_weights(
            shift_logits, workspace + CONFIG.forward.shift_weights, active_count * TILING.num_heads, LOCATION
        )
        is_checkpoint = step % CONFIG.checkpoint_interval == 0
        _address_by_content(tile, state.memory, checkpoints, is_checkpoint, workspace, active_count, CONFIG)
        tl.debug_barrier()
        _address_by_location(state.weights, new_weights, workspace, active_count, CONFIG)
        tl.debug_barrier()
        tile = _read_and_write(tile, new_weights, state, output, workspace, active_count, CONFIG)
        copy_features(new_weights, state.weights, active_count, WEIGHT_SIZE, CONFIG)
        tl.debug_barrier()

    if not TILING.streamed:
        store_memory_tile(state.memory, 0, 0, tile, TILING)


def _transpose_weights(weights: NTMWeights) -> TransposedWeights:
    layers = zip_longest(weights.input, weights.hidden)
    return TransposedWeights(
        torch.cat([matrix.t() for layer in layers for matrix in layer if matrix is not None]).contiguous(),
        tuple(weights.input_bias),
        tuple(weights.hidden_bias),
        weights.heads.t().contiguous(),
        weights.heads_bias,
    )


def launch_ntm_forward(
    shape: NTMShape,
    metadata: SequenceMetadata,
    weights: NTMWeights,
    input_projection: Tensor,
    initial_state: NTMKernelState,
    reset_state: NTMKernelState | None,
    features: Tensor,
    final_state: NTMKernelState,
    history: NTMHistory | None,
    saved: NTMSavedTensors | None,
    *,
    sequences_per_cta: int | None = None,
) -> None:
    """All steps of the controller, heads and memory. See `Kernels.launch_ntm_forward`.

    Args:
        shape: The NTM's sizes.
        metadata: The packed rows of each step.
        weights: The controller's and the heads' weights, [out, in].
        input_projection: The input's term of the first layer's gates, [R, G·U]. With ``saved``, the
            activated gates overwrite it.
        initial_state: The state before step 0, with or without the batch axis.
        reset_state: The same for the steps that ``metadata.reset`` selects.
        features: Gets the controller's output and the reads, [R, U + Hr·M].
        final_state: Gets the state after each sequence's last step, [B, ...].
        history: Gets the head weights [R, H, N] and preactivations [R, C], unless None.
        saved: Gets what backward needs, unless None.
        sequences_per_cta: Overrides `select_sequences_per_cta`.
    """
    sequences_per_cta, program_count = partition_batch(
        shape, metadata.batch_size, features.device, sequences_per_cta
    )
    config = make_config(features.dtype, shape, sequences_per_cta)
    launch_kernel(
        ntm_forward_kernel,
        (program_count,),
        features.new_empty(program_count * config.forward.size),
        *(
            _transpose_weights(weights),
            input_projection,
            initial_state,
            reset_state,
            features,
            final_state,
            history,
            saved,
        ),
        *(
            *metadata,
            features.shape[0],
            sequences_per_cta,
            *map(get_batched_bits, (initial_state, reset_state)),
        ),
        config,
        **get_max_register_options(NUM_WARPS),
    )
