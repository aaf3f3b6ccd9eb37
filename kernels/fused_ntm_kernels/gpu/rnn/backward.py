"""The backward pass of an LSTM or GRU layer: the persistent kernel, the streamed kernel and the launcher."""

import triton
import triton.language as tl
from torch import Tensor

from fused_ntm_kernels.gpu.cells.dispatch import apply_cell_backward
from fused_ntm_kernels.gpu.primitives.exchange import make_exchange
from fused_ntm_kernels.gpu.rnn.config import STEPWISE, STREAMED
from fused_ntm_kernels.gpu.rnn.launchers import (
    launch_layer,
    make_flags,
    make_state_argument,
    make_tensor_argument,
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
    finish_backward_matmul,
    load_weights,
    start_matmul,
    wait_for_operands,
)
from fused_ntm_kernels.gpu.rnn.step import (
    HAS_CELL_STATE,
    HAS_HIDDEN,
    RUNTIME_ARGUMENTS,
    get_state_rows,
    get_step_rows,
    has_flag,
    load_reset,
    load_saved,
    load_sequence_block,
    select_direction,
    store_gate_gradients,
)
from fused_ntm_kernels.gpu.rnn.streamed import (
    compute_matmul_tile,
    is_continuing,
    load_sources,
    make_columns,
    select_state_sources,
)
from fused_ntm_kernels.interface import RNNGradients, RNNSavedTensors, RNNState, RNNWeights, SequenceMetadata


@triton.jit
def _prefetch_backward(
    grad_output: tl.tensor, saved: tl.tuple, block: tl.tuple, location: tl.tuple, CONFIG: tl.constexpr
) -> tl.tuple:
    rows, mask = location
    grad = tl.load(grad_output + rows * CONFIG.hidden_size + get_unit_indices(CONFIG), mask, 0)
    saved_values = load_saved(saved, rows, get_unit_indices(CONFIG), mask, CONFIG)
    return grad, saved_values, load_reset(block, rows, mask)


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def rnn_persistent_backward_kernel(
    grad_output: tl.tensor,
    weights: tl.tuple,
    saved: tl.tuple,
    grad_final_state: tl.tuple,
    grads: tl.tuple,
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
    """All steps of a layer from the last, with W_hh and the state's gradient in registers."""
    CELL: tl.constexpr = CONFIG.cell
    block = load_sequence_block(
        first_block + tl.program_id(0), get_tile_rows(CONFIG), metadata, max_length, batch_size, flags, CONFIG
    )
    exchange = make_exchange(buffer, tl.program_id(0), max_poll_count, CONFIG.slot_size)
    matrix = select_direction(block, weights.hidden)
    resident_weights = load_weights(matrix, True, CONFIG)
    grad_hidden, grad_cell_state = load_state(grad_final_state, block, CONFIG)

    iteration = 0
    rows, mask = locate_step(block, block.max_length - 1, CONFIG)
    next_location = locate_step(block, block.max_length - 2, CONFIG)
    grad, saved_values, reset = _prefetch_backward(grad_output, saved, block, (rows, mask), CONFIG)
    while iteration < block.max_length:
        prefetched = _prefetch_backward(grad_output, saved, block, next_location, CONFIG)
        grad_input_gates, grad_hidden_gates, grad_state = apply_cell_backward(
            grad + grad_hidden, grad_cell_state, *saved_values, CELL
        )
        pending = start_matmul(grad_hidden_gates, matrix, resident_weights, exchange, iteration, CONFIG)

        second_next_location = locate_step(block, block.max_length - 3 - iteration, CONFIG)
        store_gate_gradients(
            grads, grad_input_gates, grad_hidden_gates, rows, get_unit_indices(CONFIG), mask, CONFIG
        )

        operands = wait_for_operands(pending, matrix, resident_weights, exchange, iteration, CONFIG)
        total = finish_backward_matmul(operands, resident_weights, CONFIG)
        if not CELL.has_cell_state:
            total += grad_state
        grad_hidden = tl.where(mask, tl.where(reset, 0, total), grad_hidden)
        grad_cell_state = tl.where(mask, tl.where(reset, 0, grad_state), grad_cell_state)
        grad, saved_values, reset = prefetched
        rows, mask = next_location
        next_location = second_next_location
        iteration += 1

    store_state(grads.initial_state, grad_hidden, grad_cell_state, block, CONFIG)
    if CONFIG.slot_size > 0:
        token_tensors = grads.input_gates, grads.hidden_gates
        WIDTHS: tl.constexpr = (CELL.gate_count, CELL.gate_count)
        invalidate_on_timeout(
            exchange, status, block, num_tokens, token_tensors, WIDTHS, grads.initial_state, CONFIG
        )


@triton.jit
def _compute_output_gradient(
    grad_output: tl.tensor,
    grad_final_state: tl.tuple,
    matrix: tl.tensor,
    grads: tl.tuple,
    next_gate_grads: tl.tuple,
    step_rows: tl.tuple,
    columns: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The ``columns`` of the total gradient of a step's output; before step 0, of the initial state."""
    P: tl.constexpr = CONFIG.output_size
    rows, state_rows, active, has_started, has_grad_final_state = step_rows
    column_mask = columns < P
    total = tl.load(grad_output + rows * P + columns, active & column_mask, 0)
    total += tl.load(
        grad_final_state.hidden + state_rows * P + columns,
        active & ~has_started & has_grad_final_state & column_mask,
        0,
    )
    if not CONFIG.cell.has_cell_state:
        total += tl.load(grads.initial_state.hidden + state_rows * P + columns, has_started & column_mask, 0)
    GATE_SIZE: tl.constexpr = CONFIG.cell.gate_count * CONFIG.hidden_size
    total += compute_matmul_tile(*next_gate_grads, matrix, columns, GATE_SIZE, P, False, CONFIG)
    tl.debug_barrier()  # without a cell state, the gradient of h is updated in place
    tl.store(
        grads.initial_state.hidden + state_rows * P + columns, total, has_started & ~active & column_mask
    )
    return total


@triton.jit(do_not_specialize=RUNTIME_ARGUMENTS)
def rnn_streamed_backward_kernel(
    grad_output: tl.tensor,
    weights: tl.tuple,
    saved: tl.tuple,
    grad_final_state: tl.tuple,
    grads: tl.tuple,
    metadata: tl.tuple,
    max_length: tl.tensor,
    batch_size: tl.tensor,
    flags: tl.tensor,
    stage: tl.tensor,
    end_stage: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """The stages from ``stage`` up to ``end_stage``, with the weights streamed from L2.

    A step begins with the matmul of the next step's gate gradients and W_hh, so there is one extra stage.
    Between stages, ``grads.initial_state`` holds the state's gradient without that matmul's term.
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
    state_rows = get_state_rows(block)[0]
    matrix = select_direction(block, weights.hidden)
    end_stage = tl.minimum(end_stage, block.max_length * CONFIG.stage_count + 1)
    while stage < end_stage:
        step = block.max_length - 1 - stage // CONFIG.stage_count
        rows, active = get_step_rows(block, step)
        next_rows, has_started = get_step_rows(block, step + 1)
        step_rows = rows, state_rows, active, has_started, has_flag(block, HAS_HIDDEN)
        next_gate_grads = (
            grads.hidden_gates + next_rows * (CELL.gate_count * U),
            is_continuing(block, next_rows, has_started),
        )
        if CONFIG.stage_count == 2 and stage % 2 == 0:
            for column_start in range(0, min(CONFIG.units_per_program, P), CONFIG.block_n):
                columns = make_columns(column_start, CONFIG)
                grad = _compute_output_gradient(
                    grad_output, grad_final_state, matrix, grads, next_gate_grads, step_rows, columns, CONFIG
                )
                tl.store(grads.projected_hidden + rows * P + columns, grad, active & (columns < P))
        else:
            continues = is_continuing(block, rows, active)
            state_grads = grads.initial_state.cell if CELL.has_cell_state else grads.initial_state.hidden
            for column_start in range(0, CONFIG.units_per_program, CONFIG.block_n):
                columns = make_columns(column_start, CONFIG)
                mask = active & (columns < U)
                saved_values = load_saved(saved, rows, columns, mask, CONFIG)
                grad_cell_state = None
                if CELL.has_cell_state:
                    state_sources = select_state_sources(
                        state_grads + state_rows * U,
                        grad_final_state.cell,
                        state_rows,
                        has_started,
                        active,
                        has_flag(block, HAS_CELL_STATE),
                        U,
                    )
                    grad_cell_state = load_sources(state_sources, columns, U)
                if CONFIG.stage_count == 1:
                    grad = _compute_output_gradient(
                        grad_output,
                        grad_final_state,
                        matrix,
                        grads,
                        next_gate_grads,
                        step_rows,
                        columns,
                        CONFIG,
                    )
                else:
                    left = grads.projected_hidden + rows * P
                    projection = select_direction(block, weights.projection)
                    grad = compute_matmul_tile(left, active, projection, columns, P, U, False, CONFIG)
                    tl.debug_barrier()  # the cell state's gradient is updated in place
                grad_input_gates, grad_hidden_gates, grad_state = apply_cell_backward(
                    grad, grad_cell_state, *saved_values, CELL
                )
                store_gate_gradients(grads, grad_input_gates, grad_hidden_gates, rows, columns, mask, CONFIG)
                tl.store(state_grads + state_rows * U + columns, tl.where(continues, grad_state, 0), mask)
        tl.debug_barrier()
        stage += 1


@retry_without_tables
def launch_rnn_backward(
    cell_type: int,
    metadata: SequenceMetadata,
    weights: RNNWeights,
    saved: RNNSavedTensors,
    grad_output: Tensor,
    grad_final_state: RNNState,
    grads: RNNGradients,
) -> None:
    """The backward pass of `launch_rnn_forward`, which documents the arguments that they share.

    Args:
        grad_output: [R, D, P].
        grad_final_state: The gradients of h [D, B, P] and c [D, B, U]. None reads as zeros.
        grads: Gets the gradients of the gates [R, D, G·U] and of the initial state.
    """
    config = select_call_config(cell_type, metadata, weights, is_backward=True)
    is_streamed = config.variant in (STREAMED, STEPWISE)
    launch_layer(
        rnn_streamed_backward_kernel if is_streamed else rnn_persistent_backward_kernel,
        config,
        metadata,
        make_flags(metadata, weights, grad_final_state, saves_for_backward=False),
        metadata.max_length * config.stage_count + 1,
        make_tensor_argument(grad_output, grad_output.dtype, grad_output.device),
        make_weights_argument(*weights),
        saved,
        make_state_argument(grad_final_state, grad_output),
        grads._replace(initial_state=make_state_argument(grads.initial_state, grad_output)),
    )
