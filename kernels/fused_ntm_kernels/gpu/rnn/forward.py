"""The forward pass of an LSTM or GRU layer: the persistent kernel, the streamed kernel and the launcher."""

import triton
import triton.language as tl
from torch import Tensor

from fused_ntm_kernels.gpu.cells.dispatch import apply_cell, load_gates
from fused_ntm_kernels.gpu.primitives.exchange import make_exchange
from fused_ntm_kernels.gpu.rnn.config import STEPWISE, STREAMED
from fused_ntm_kernels.gpu.rnn.launchers import (
    get_null_tensor,
    launch_layer,
    make_flags,
    make_state_argument,
    make_weights_argument,
    retry_without_tables,
    select_call_config,
)
from fused_ntm_kernels.gpu.rnn.persistent import (
    get_tile_rows,
    get_unit_indices,
    invalidate_on_timeout,
    load_state,
    locate_step,
    store_state,
)
from fused_ntm_kernels.gpu.rnn.resident_matmul import (
    finish_forward_matmul,
    load_weights,
    start_matmul,
    wait_for_operands,
)
from fused_ntm_kernels.gpu.rnn.step import (
    HAS_CELL_STATE,
    HAS_HIDDEN,
    RUNTIME_ARGUMENTS,
    SAVES_FOR_BACKWARD,
    get_gate_offsets,
    get_state_rows,
    get_step_rows,
    has_flag,
    load_bias,
    load_reset,
    load_sequence_block,
    select_direction,
    store_saved,
)
from fused_ntm_kernels.gpu.rnn.streamed import (
    accumulate_matmuls,
    compute_matmul_tile,
    is_continuing,
    load_sources,
    make_columns,
    select_state_sources,
)
from fused_ntm_kernels.interface import RNNSavedTensors, RNNState, RNNWeights, SequenceMetadata


@triton.jit
def _prefetch_forward(
    input_projection: tl.tensor, block: tl.tuple, location: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    rows, mask = location
    pointers = input_projection + get_gate_offsets(rows, get_unit_indices(CONFIG), CONFIG)
    gates = load_gates(pointers, CONFIG.hidden_size, mask, CONFIG.cell.gate_count)
    return gates, load_reset(block, rows, mask)


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def rnn_persistent_forward_kernel(
    input_projection: tl.tensor,
    output: tl.tensor,
    weights: tl.tuple,
    initial_state: tl.tuple,
    final_state: tl.tuple,
    saved: tl.tuple,
    metadata: tl.tuple,
    max_length: tl.tensor,
    batch_size: tl.tensor,
    flags: tl.tensor,
    first_block: tl.tensor,
    num_tokens: tl.tensor,
    buffer: tl.tensor,
    status: tl.tensor,
    max_poll_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """All steps of a layer, with W_hh and the state in registers. See persistent.py."""
    CELL: tl.constexpr = CONFIG.cell
    block = load_sequence_block(
        first_block + tl.program_id(0), get_tile_rows(CONFIG), metadata, max_length, batch_size, flags, CONFIG
    )
    exchange = make_exchange(buffer, tl.program_id(0), max_poll_count, CONFIG.slot_size)
    unit_indices, matrix = get_unit_indices(CONFIG), select_direction(block, weights.hidden)
    resident_weights = load_weights(matrix, False, CONFIG)
    hidden, cell_state = load_state(initial_state, block, CONFIG)
    bias = load_bias(block, weights.hidden_bias, unit_indices, tl.zeros_like(hidden), CONFIG)

    step = 0
    start_matmul((hidden,), matrix, resident_weights, exchange, step, CONFIG)
    rows, mask = locate_step(block, step, CONFIG)
    input_gates, reset = _prefetch_forward(input_projection, block, (rows, mask), CONFIG)
    while step < block.max_length:
        next_location = locate_step(block, step + 1, CONFIG)
        operands = wait_for_operands((hidden,), matrix, resident_weights, exchange, step, CONFIG)
        # Loads return in order, so one that misses the cache must not come just before a poll.
        prefetched = _prefetch_forward(input_projection, block, next_location, CONFIG)
        matmul_gates = finish_forward_matmul(operands, resident_weights, CONFIG)
        hidden_gates = ()
        for gate in tl.static_range(len(bias)):
            hidden_gates += (bias[gate] + tl.where(reset, 0, matmul_gates[gate]),)
        previous_hidden = tl.where(reset, 0, hidden)
        state = tl.where(reset, 0, cell_state) if CELL.has_cell_state else previous_hidden
        new_hidden, state, activated_gates, cell_intermediate = apply_cell(
            input_gates, hidden_gates, state, CELL
        )
        hidden, cell_state = tl.where(mask, new_hidden, hidden), tl.where(mask, state, cell_state)
        step += 1
        start_matmul((hidden,), matrix, resident_weights, exchange, step, CONFIG)

        if CONFIG.slot_size == 0:
            tl.debug_barrier()  # several warps have loaded each gate that one now overwrites
        offsets = rows * CONFIG.hidden_size + unit_indices
        save_mask = mask & has_flag(block, SAVES_FOR_BACKWARD)
        tl.store(output + offsets, hidden, mask)
        tl.store(saved.previous_hidden + offsets, previous_hidden, save_mask)
        store_saved(saved, activated_gates, cell_intermediate, rows, unit_indices, save_mask, CONFIG)
        input_gates, reset = prefetched
        rows, mask = next_location

    store_state(final_state, hidden, cell_state, block, CONFIG)
    if CONFIG.slot_size > 0:
        # `input_projection` holds the saved gates, so backward returns NaN too.
        token_tensors = output, input_projection
        WIDTHS: tl.constexpr = (1, CELL.gate_count)
        invalidate_on_timeout(exchange, status, block, num_tokens, token_tensors, WIDTHS, final_state, CONFIG)


@triton.jit
def _store_output(
    hidden: tl.tensor,
    hidden_sources: tl.tuple,
    output: tl.tensor,
    final_hidden: tl.tensor,
    saved: tl.tuple,
    step_rows: tl.tuple,
    columns: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Store the ``columns`` of a step's output, and save those of the previous one for backward."""
    rows, state_rows, active, is_last_step, saves_for_backward = step_rows
    column_mask = columns < CONFIG.output_size
    tl.store(output + rows * CONFIG.output_size + columns, hidden, active & column_mask)
    tl.store(final_hidden + state_rows * CONFIG.output_size + columns, hidden, is_last_step & column_mask)
    previous_hidden = load_sources(hidden_sources, columns, CONFIG.output_size)
    tl.store(
        saved.previous_hidden + rows * CONFIG.output_size + columns,
        previous_hidden,
        active & saves_for_backward & column_mask,
    )


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def rnn_streamed_forward_kernel(
    input_projection: tl.tensor,
    output: tl.tensor,
    weights: tl.tuple,
    initial_state: tl.tuple,
    final_state: tl.tuple,
    saved: tl.tuple,
    metadata: tl.tuple,
    max_length: tl.tensor,
    batch_size: tl.tensor,
    flags: tl.tensor,
    stage: tl.tensor,
    end_stage: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """The stages from ``stage`` up to ``end_stage``, with the weights streamed from L2. See streamed.py.

    The weights are [in, out]: column-major for tensor cores, and otherwise row-major.
    """
    CELL: tl.constexpr = CONFIG.cell
    U: tl.constexpr = CONFIG.hidden_size
    P: tl.constexpr = CONFIG.output_size
    block = load_sequence_block(
        tl.program_id(0),
        tl.arange(0, CONFIG.block_batch)[:, None],
        metadata,
        max_length,
        batch_size,
        flags,
        CONFIG,
    )
    state_rows, saves_for_backward = get_state_rows(block)[0], has_flag(block, SAVES_FOR_BACKWARD)
    matrix = select_direction(block, weights.hidden)
    end_stage = tl.minimum(end_stage, block.max_length * CONFIG.stage_count)
    while stage < end_stage:
        step = stage // CONFIG.stage_count
        rows, active = get_step_rows(block, step)
        previous_rows, has_started = get_step_rows(block, step - 1)
        step_rows = rows, state_rows, active, active & ~get_step_rows(block, step + 1)[1], saves_for_backward
        continues = is_continuing(block, rows, active)
        hidden_sources = select_state_sources(
            output + previous_rows * P,
            initial_state.hidden,
            state_rows,
            has_started,
            continues,
            has_flag(block, HAS_HIDDEN),
            P,
        )
        state_sources = hidden_sources
        if CELL.has_cell_state:
            state_sources = select_state_sources(
                final_state.cell + state_rows * U,
                initial_state.cell,
                state_rows,
                has_started,
                continues,
                has_flag(block, HAS_CELL_STATE),
                U,
            )
        if CONFIG.stage_count == 1 or stage % 2 == 0:
            # Addresses hoisted out of this loop would spill.
            for column_start in tl.range(0, CONFIG.units_per_program, CONFIG.block_n, disable_licm=True):
                columns = make_columns(column_start, CONFIG)
                mask = active & (columns < U)
                gate_pointers = input_projection + get_gate_offsets(rows, columns, CONFIG)
                input_gates = load_gates(gate_pointers, U, mask, CELL.gate_count)
                state = load_sources(state_sources, columns, U)
                bias = load_bias(block, weights.hidden_bias, columns, tl.zeros_like(state), CONFIG)
                hidden_gates = accumulate_matmuls(
                    bias, hidden_sources, matrix, columns, P, U, CONFIG.uses_tensor_cores, CONFIG
                )
                tl.debug_barrier()  # the cell state is updated in place
                hidden, state, activated_gates, cell_intermediate = apply_cell(
                    input_gates, hidden_gates, state, CELL
                )
                save_mask = mask & saves_for_backward
                store_saved(saved, activated_gates, cell_intermediate, rows, columns, save_mask, CONFIG)
                if CELL.has_cell_state:
                    tl.store(final_state.cell + state_rows * U + columns, state, mask)
                if CONFIG.stage_count == 1:
                    _store_output(
                        hidden, hidden_sources, output, final_state.hidden, saved, step_rows, columns, CONFIG
                    )
                else:
                    tl.store(saved.unprojected_hidden + rows * U + columns, hidden, mask)
        else:
            for column_start in range(0, min(CONFIG.units_per_program, P), CONFIG.block_n):
                columns = make_columns(column_start, CONFIG)
                left = saved.unprojected_hidden + rows * U
                projection = select_direction(block, weights.projection)
                hidden = compute_matmul_tile(
                    left, active, projection, columns, U, P, CONFIG.uses_tensor_cores, CONFIG
                )
                _store_output(
                    hidden, hidden_sources, output, final_state.hidden, saved, step_rows, columns, CONFIG
                )
        tl.debug_barrier()
        stage += 1


@retry_without_tables
def launch_rnn_forward(
    cell_type: int,
    metadata: SequenceMetadata,
    weights: RNNWeights,
    input_projection: Tensor,
    initial_state: RNNState,
    output: Tensor,
    final_state: RNNState,
    saved: RNNSavedTensors | None,
) -> None:
    """One layer over all steps and directions. See `Kernels.launch_rnn_forward`.

    Args:
        cell_type: An index into `CELL_SPECS`.
        metadata: The packed rows of each step.
        weights: For each direction, W_hh [G·U, P], b_hh [G·U] and the projection [P, U].
        input_projection: W_ih·x + b_ih, [R, D, G·U]. With ``saved``, the activated gates overwrite it.
        initial_state: h [D, B, P] and c [D, B, U]. None reads as zeros.
        output: Gets each step's h, [R, D, P].
        final_state: Gets the state after each sequence's last step.
        saved: Gets what backward needs. None in inference.
    """
    config = select_call_config(cell_type, metadata, weights, is_backward=False)
    flags = make_flags(metadata, weights, initial_state, saves_for_backward=saved is not None)
    saved_argument = saved or RNNSavedTensors(*[get_null_tensor(output.dtype, output.device)] * 4)
    kernel, initial_argument = rnn_persistent_forward_kernel, make_state_argument(initial_state, output)
    if config.variant in (STREAMED, STEPWISE):
        kernel = rnn_streamed_forward_kernel
        if initial_state.hidden is None:  # a second source of the matmul's input would double its loads
            initial_argument = initial_argument._replace(hidden=None)
        if not config.uses_tensor_cores:  # adjacent threads take adjacent units, which must not share a bank
            weights = weights._replace(
                hidden=[matrix.t().contiguous() for matrix in weights.hidden],
                projection=[matrix.t().contiguous() for matrix in weights.projection],
            )
        if weights.projection and saved is None:
            saved_argument = saved_argument._replace(
                unprojected_hidden=output.new_empty((*output.shape[:2], config.hidden_size))
            )
    tensors = (
        input_projection,
        output,
        make_weights_argument(*weights),
        initial_argument,
        make_state_argument(final_state, output),
        saved_argument,
    )
    launch_layer(kernel, config, metadata, flags, metadata.max_length * config.stage_count, *tensors)
