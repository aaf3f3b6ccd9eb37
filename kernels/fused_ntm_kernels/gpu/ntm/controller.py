"""One step of an NTM's controller and heads' linear layer for a CTA's sequences, forward and backward.

A layer is its matmuls, a barrier, its cell and a barrier. ``row`` is the first sequence's packed row, of
``num_tokens``, and ``saved_row`` is its row in an [L · R, ...] tensor.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fused_ntm_kernels.gpu.cells.dispatch import apply_cell, apply_cell_backward, load_gates, store_gates
from fused_ntm_kernels.gpu.ntm.matmul import load_matmul_result, store_partial_sums
from fused_ntm_kernels.gpu.ntm.state import make_feature_tile
from fused_ntm_kernels.gpu.primitives.tiling import sync_replicas


class TransposedWeights(NamedTuple):
    """The forward kernel's weights. The matrices are contiguous, in [in, out] layout."""

    gates: Tensor  # for each layer the rows of W_ih and then those of W_hh, with G·U columns
    input_bias: tuple[Tensor, ...]
    hidden_bias: tuple[Tensor, ...]
    heads: Tensor  # [U, C]
    heads_bias: Tensor


@triton.jit
def _multiply_gates(
    weights: tl.tuple,
    resident_weights: tl.tuple,
    input_projection: tl.tensor,
    state: tl.tuple,
    workspace: tl.tensor,
    active_count: tl.tensor,
    LAYER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Stores the partial sums of the gates, and separately of the hidden gates if the cell needs that."""
    BLOCK_BATCH: tl.constexpr = CONFIG.block_batch
    U: tl.constexpr = CONFIG.hidden_size
    HIDDEN: tl.constexpr = CONFIG.forward_matmuls.hidden
    READS: tl.constexpr = CONFIG.forward_matmuls.reads
    INPUT: tl.constexpr = HIDDEN if LAYER else READS
    HIDDEN_ROW: tl.constexpr = READS.input_size + LAYER * (2 * U if CONFIG.cell.is_recurrent else U)
    hidden, hidden_weight = state.hidden + LAYER * U, weights.gates + HIDDEN_ROW * HIDDEN.output_size
    input_weight = hidden_weight - INPUT.input_size * HIDDEN.output_size
    if LAYER == 0:
        input_term = state.reads, READS.input_size, input_weight, ()
        input_bias = input_projection, HIDDEN.output_size
    else:
        input_term = hidden - U, CONFIG.num_layers * U, input_weight, ()
        input_bias = weights.input_bias[LAYER], 0
    sums = workspace + CONFIG.forward.input_sums
    hidden_term = hidden, CONFIG.num_layers * U, hidden_weight, resident_weights
    if CONFIG.cell.is_recurrent and not CONFIG.cell.has_separate_hidden_gates:
        biases = input_bias, (weights.hidden_bias[LAYER], 0)
        store_partial_sums(sums, biases, input_term, hidden_term, active_count, INPUT, HIDDEN, BLOCK_BATCH)
    else:
        store_partial_sums(sums, (input_bias,), input_term, None, active_count, INPUT, None, BLOCK_BATCH)
    if CONFIG.cell.has_separate_hidden_gates:
        sums, biases = workspace + CONFIG.forward.hidden_sums, ((weights.hidden_bias[LAYER], 0),)
        store_partial_sums(sums, biases, hidden_term, None, active_count, HIDDEN, None, BLOCK_BATCH)


@triton.jit
def _load_gate_sums(
    sums: tl.tensor, sequences: tl.tensor, unit_indices: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    MATMUL: tl.constexpr = CONFIG.forward_matmuls.hidden
    G: tl.constexpr = CONFIG.cell.gate_count
    gates = ()
    for gate in tl.static_range(G):
        gates += (
            load_matmul_result(sums + gate * CONFIG.hidden_size, sequences, unit_indices, mask, MATMUL),
        )
    return gates


@triton.jit
def _run_cell_stage(
    state: tl.tuple,
    features: tl.tensor,
    saved: tl.tuple,
    saved_row: tl.tensor,
    workspace: tl.tensor,
    active_count: tl.tensor,
    LAYER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Applies the cell to the gates' partial sums, and updates the layer's ``state`` in place."""
    CELL: tl.constexpr = CONFIG.cell
    U: tl.constexpr = CONFIG.hidden_size
    G: tl.constexpr = CELL.gate_count
    for column_start in range(0, U, CONFIG.block_features):
        sequences, unit_indices, mask = make_feature_tile(column_start, active_count, U, CONFIG)
        state_offsets = (sequences * CONFIG.num_layers + LAYER) * U + unit_indices
        gates = _load_gate_sums(workspace + CONFIG.forward.input_sums, sequences, unit_indices, mask, CONFIG)
        previous_hidden = tl.load(state.hidden + state_offsets, mask, 0) if CELL.is_recurrent else None
        previous_state = (
            tl.load(state.cell + state_offsets, mask, 0) if CELL.has_cell_state else previous_hidden
        )
        hidden_gates = None
        if CELL.has_separate_hidden_gates:
            hidden_gates = _load_gate_sums(
                workspace + CONFIG.forward.hidden_sums, sequences, unit_indices, mask, CONFIG
            )
        output, new_state, gates, cell_intermediate = apply_cell(gates, hidden_gates, previous_state, CELL)
        if CELL.is_recurrent:
            tl.debug_barrier()  # the stores are in place

        tl.store(state.hidden + state_offsets, output, mask)
        if CELL.has_cell_state:
            tl.store(state.cell + state_offsets, new_state, mask)
        if CONFIG.num_layers - 1 == LAYER:
            tl.store(features + (sequences * (U + CONFIG.state_sizes[2]) + unit_indices), output, mask)
        if saved is not None:
            store_gates(
                saved.gates + saved_row * (G * U) + (sequences * (G * U) + unit_indices), U, mask, gates
            )
            saved_offsets = saved_row * U + (sequences * U + unit_indices)
            if CELL.is_recurrent:
                tl.store(saved.cell_intermediate + saved_offsets, cell_intermediate, mask)
                tl.store(saved.previous_hidden + saved_offsets, previous_hidden, mask)
            if CONFIG.num_layers - 1 > LAYER:
                tl.store(saved.lower_hidden + saved_offsets, output, mask)


@triton.jit
def run_controller_step(
    weights: tl.tuple,
    resident_weights: tl.tuple,
    input_projection: tl.tensor,
    state: tl.tuple,
    features: tl.tensor,
    saved: tl.tuple,
    row: tl.tensor,
    num_tokens: tl.tensor,
    workspace: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Stores each layer's output in ``state.hidden``, the last also in ``features``, and the heads' sums."""
    U: tl.constexpr = CONFIG.hidden_size
    L: tl.constexpr = CONFIG.num_layers
    HEADS: tl.constexpr = CONFIG.forward_matmuls.heads
    input_projection += row * (CONFIG.cell.gate_count * U)
    for layer in tl.static_range(L):
        _multiply_gates(
            weights, resident_weights, input_projection, state, workspace, active_count, layer, CONFIG
        )
        tl.debug_barrier()
        _run_cell_stage(
            state, features, saved, layer * num_tokens + row, workspace, active_count, layer, CONFIG
        )
        tl.debug_barrier()
    sums, term = workspace + CONFIG.forward.head_sums, (state.hidden + (L - 1) * U, L * U, weights.heads, ())
    store_partial_sums(
        sums, ((weights.heads_bias, 0),), term, None, active_count, HEADS, None, CONFIG.block_batch
    )
    tl.debug_barrier()


@triton.jit
def _run_cell_stage_backward(
    grad_state: tl.tuple,
    saved: tl.tuple,
    grads: tl.tuple,
    saved_row: tl.tensor,
    workspace: tl.tensor,
    active_count: tl.tensor,
    LAYER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Stores the gates' gradients, and in ``grad_state`` the state's gradient without the W_hh term."""
    CELL: tl.constexpr = CONFIG.cell
    U: tl.constexpr = CONFIG.hidden_size
    G: tl.constexpr = CELL.gate_count
    MATMUL: tl.constexpr = CONFIG.backward_matmuls.heads
    for column_start in range(0, U, CONFIG.block_features):
        sequences, unit_indices, mask = make_feature_tile(column_start, active_count, U, CONFIG)
        state_offsets = (sequences * CONFIG.num_layers + LAYER) * U + unit_indices
        saved_offsets = saved_row * U + (sequences * U + unit_indices)
        gate_offsets = saved_row * (G * U) + (sequences * (G * U) + unit_indices)
        gates = load_gates(saved.gates + gate_offsets, U, mask, G)
        grad = load_matmul_result(
            workspace + CONFIG.gradients.output_sums, sequences, unit_indices, mask, MATMUL
        )
        grad_cell_state, cell_intermediate, previous_state = None, None, None
        if CELL.is_recurrent:
            grad += tl.load(grad_state.hidden + state_offsets, mask, 0)
            cell_intermediate = tl.load(saved.cell_intermediate + saved_offsets, mask, 0)
            state_pointers = (grad_state.cell if CELL.has_cell_state else grad_state.hidden) + state_offsets
            if CELL.has_cell_state:
                grad_cell_state, previous_state = tl.load(state_pointers, mask, 0), cell_intermediate
            else:
                previous_state = tl.load(saved.previous_hidden + saved_offsets, mask, 0)
        grad_gates, grad_hidden_gates, grad_previous_state = apply_cell_backward(
            grad, grad_cell_state, gates, cell_intermediate, previous_state, CELL
        )
        if CELL.has_separate_hidden_gates:
            store_gates(grads.hidden_gates + gate_offsets, U, mask, grad_hidden_gates)
        if CELL.is_recurrent:
            sync_replicas(grad_previous_state)
            tl.store(state_pointers, grad_previous_state, mask)
        store_gates(grads.input_gates + gate_offsets, U, mask, grad_gates)


@triton.jit
def _store_result(
    sums: tl.tensor,
    target: tl.tensor,
    active_count: tl.tensor,
    STRIDE: tl.constexpr,
    MATMUL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    for column_start in range(0, MATMUL.output_size, CONFIG.block_features):
        sequences, columns, mask = make_feature_tile(column_start, active_count, MATMUL.output_size, CONFIG)
        result = load_matmul_result(sums, sequences, columns, mask, MATMUL)
        tl.store(target + (sequences * STRIDE + columns), result, mask)


@triton.jit
def run_controller_step_backward(
    weights: tl.tuple,
    resident_weights: tl.tuple,
    grad_features: tl.tensor,
    grad_state: tl.tuple,
    saved: tl.tuple,
    grads: tl.tuple,
    row: tl.tensor,
    num_tokens: tl.tensor,
    workspace: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Backpropagates ``grads.heads`` through the layers. Updates hidden, cell and reads of ``grad_state``."""
    BLOCK_BATCH: tl.constexpr = CONFIG.block_batch
    U: tl.constexpr = CONFIG.hidden_size
    L: tl.constexpr = CONFIG.num_layers
    HEADS: tl.constexpr = CONFIG.backward_matmuls.heads
    HIDDEN: tl.constexpr = CONFIG.backward_matmuls.hidden
    READS: tl.constexpr = CONFIG.backward_matmuls.reads
    output_sums = workspace + CONFIG.gradients.output_sums
    hidden_sums, read_sums = workspace + CONFIG.gradients.hidden_sums, workspace + CONFIG.gradients.read_sums
    head_term = grads.heads + row * HEADS.input_size, HEADS.input_size, weights.heads, ()
    store_partial_sums(
        output_sums,
        ((grad_features, U + READS.output_size),),
        head_term,
        None,
        active_count,
        HEADS,
        None,
        BLOCK_BATCH,
    )
    tl.debug_barrier()
    for layer in tl.static_range(L - 1, -1, -1):
        saved_row = layer * num_tokens + row
        _run_cell_stage_backward(grad_state, saved, grads, saved_row, workspace, active_count, layer, CONFIG)
        tl.debug_barrier()
        grad_hidden, gate_offset = grad_state.hidden + layer * U, saved_row * HIDDEN.input_size
        if CONFIG.cell.is_recurrent:
            term = (
                grads.hidden_gates + gate_offset,
                HIDDEN.input_size,
                weights.hidden[layer],
                resident_weights,
            )
            addends = () if CONFIG.cell.has_cell_state else ((grad_hidden, L * U),)
            store_partial_sums(hidden_sums, addends, term, None, active_count, HIDDEN, None, BLOCK_BATCH)
        term = grads.input_gates + gate_offset, HIDDEN.input_size, weights.input[layer], ()
        if layer == 0:
            store_partial_sums(read_sums, (), term, None, active_count, READS, None, BLOCK_BATCH)
        else:
            store_partial_sums(output_sums, (), term, None, active_count, HIDDEN, None, BLOCK_BATCH)
        tl.debug_barrier()
        if CONFIG.cell.is_recurrent:
            _store_result(hidden_sums, grad_hidden, active_count, L * U, HIDDEN, CONFIG)
    _store_result(read_sums, grad_state.reads, active_count, READS.output_size, READS, CONFIG)
    tl.debug_barrier()
