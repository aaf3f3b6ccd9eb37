"""The head parameters: their layout, their activations, and the activations' gradients.

A buffer of activated parameters for several *slots* (sequences, or steps of sequences) is parameter-major:
the keys of all slots, then their betas, and so on. So the heads of consecutive slots are rows of one matrix.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.memory.location import LocationViews
from fused_ntm_kernels.gpu.ntm.matmul import load_matmul_result
from fused_ntm_kernels.gpu.ntm.state import get_head_rows, make_feature_tile
from fused_ntm_kernels.gpu.primitives.numerics import (
    sigmoid,
    sigmoid_backward,
    softplus,
    softplus_backward,
    tanh,
    tanh_backward,
)
from fused_ntm_kernels.gpu.primitives.softmax import (
    init_online_softmax,
    softmax,
    softmax_backward,
    update_online_softmax,
)
from fused_ntm_kernels.gpu.primitives.tiling import load_tile, make_dense_view, make_head_tile, store_tile


class HeadViews(NamedTuple):
    """Views of one slot's activated parameters, or of their gradients. The shifts are still logits."""

    key: tl.tuple
    beta: tl.tuple
    gate: tl.tuple
    shift: tl.tuple
    gamma: tl.tuple
    erase: tl.tuple
    add: tl.tuple


@triton.jit
def get_head_views(
    parameters: tl.tensor, slot: tl.tensor, SLOTS: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    H: tl.constexpr = CONFIG.addressing.num_heads
    M: tl.constexpr = CONFIG.addressing.width
    return HeadViews(
        make_dense_view(parameters + SLOTS * CONFIG.columns.key, slot, H, M),
        make_dense_view(parameters + SLOTS * CONFIG.columns.beta, slot, H, 1),
        make_dense_view(parameters + SLOTS * CONFIG.columns.gate, slot, H, 1),
        make_dense_view(parameters + SLOTS * CONFIG.columns.shift, slot, H, CONFIG.addressing.num_shifts),
        make_dense_view(parameters + SLOTS * CONFIG.columns.gamma, slot, H, 1),
        make_dense_view(parameters + SLOTS * CONFIG.columns.erase, slot, CONFIG.writing.num_heads, M),
        make_dense_view(parameters + SLOTS * CONFIG.columns.add, slot, CONFIG.writing.num_heads, M),
    )


@triton.jit
def get_location_views(
    heads: tl.tuple,
    shift_weights: tl.tensor,
    previous_weights: tl.tensor,
    first_head: tl.tensor,
    head_count: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tuple:
    """The `LocationViews` of the heads of consecutive slots. ``heads`` is the first slot's `HeadViews`."""
    return LocationViews(
        get_head_rows(heads.gate[0], first_head, head_count, 1),
        get_head_rows(shift_weights, first_head, head_count, TILING.num_shifts),
        get_head_rows(heads.gamma[0], first_head, head_count, 1),
        get_head_rows(previous_weights, first_head, head_count, TILING.num_rows),
    )


@triton.jit
def get_parameter_offsets(
    slots: tl.tensor, columns: tl.tensor, SLOTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The offsets of [slots, columns] in a parameter-major buffer."""
    if SLOTS == 1:
        return slots + columns
    else:
        first_column, size = columns * 0, columns * 0 + COLUMNS.beta
        for index in tl.static_range(1, len(COLUMNS) - 1):
            first_column = tl.where(columns < COLUMNS[index], first_column, COLUMNS[index])
            size = tl.where(columns < COLUMNS[index], size, COLUMNS[index + 1] - COLUMNS[index])
        return (SLOTS - 1) * first_column + columns + slots * size


@triton.jit
def _select_by_column(column: tl.tensor, choices: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    """Select among the ``choices`` for: key and add, beta, gate and erase, shift, and gamma."""
    selected = tl.where(column < COLUMNS.add, choices[2], choices[0])
    selected = tl.where(column < COLUMNS.erase, choices[4], selected)
    selected = tl.where(column < COLUMNS.gamma, choices[3], selected)
    selected = tl.where(column < COLUMNS.shift, choices[2], selected)
    selected = tl.where(column < COLUMNS.gate, choices[1], selected)
    return tl.where(column < COLUMNS.beta, choices[0], selected)


@triton.jit
def activate_head_parameters(
    preactivations: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    softplus_result = softplus(preactivations)
    return _select_by_column(
        column,
        (tanh(preactivations), softplus_result, sigmoid(preactivations), preactivations, 1 + softplus_result),
        COLUMNS,
    )


@triton.jit
def activate_head_parameters_backward(
    grad: tl.tensor, preactivations: tl.tensor, result: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    grad_softplus = softplus_backward(grad, preactivations)
    choices = tanh_backward(grad, result), grad_softplus, sigmoid_backward(grad, result), grad, grad_softplus
    return _select_by_column(column, choices, COLUMNS)


@triton.jit
def compute_shift_weights(
    logits: tl.tensor, shift_weights: tl.tensor, head_count: tl.tensor, TILING: tl.constexpr
) -> None:
    """The softmax of the [head_count, shifts] ``logits``: the one activation that is not elementwise."""
    indices = make_head_tile(0, TILING.num_shifts, TILING.block_shifts, TILING)
    for first_head in range(0, head_count, TILING.num_heads):
        tile = load_tile(get_head_rows(logits, first_head, head_count, TILING.num_shifts), *indices)
        in_range = indices[1] < TILING.num_shifts
        statistics = update_online_softmax(
            init_online_softmax(TILING.block_heads, tile.dtype), tile, in_range, None
        )
        target = get_head_rows(shift_weights, first_head, head_count, TILING.num_shifts)
        store_tile(target, *indices, softmax(tile, in_range, statistics))


@triton.jit
def compute_shift_weights_backward(
    grad_weights: tl.tensor,
    shift_weights: tl.tensor,
    grad_logits: tl.tensor,
    head_count: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    indices = make_head_tile(0, TILING.num_shifts, TILING.block_shifts, TILING)
    for first_head in range(0, head_count, TILING.num_heads):
        grad = load_tile(get_head_rows(grad_weights, first_head, head_count, TILING.num_shifts), *indices)
        result = load_tile(get_head_rows(shift_weights, first_head, head_count, TILING.num_shifts), *indices)
        grad = softmax_backward(grad, result, tl.sum(grad * result, 1, keep_dims=True))
        store_tile(get_head_rows(grad_logits, first_head, head_count, TILING.num_shifts), *indices, grad)


@triton.jit
def compute_head_parameters(
    sums: tl.tensor,
    preactivations: tl.tensor,
    parameters: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Activate the heads' linear layer, from its partial ``sums``.

    Also stores ``preactivations`` [active_count, C], unless that is None.
    """
    COLUMNS: tl.constexpr = CONFIG.columns
    MATMUL: tl.constexpr = CONFIG.forward_matmuls.heads
    for column_start in range(0, COLUMNS.size, CONFIG.block_features):
        sequences, columns, mask = make_feature_tile(column_start, active_count, COLUMNS.size, CONFIG)
        tile = load_matmul_result(sums, sequences, columns, mask, MATMUL)
        offsets = get_parameter_offsets(sequences, columns, CONFIG.block_batch, COLUMNS)
        tl.store(parameters + offsets, activate_head_parameters(tile, columns, COLUMNS), mask)
        if preactivations is not None:
            tl.store(preactivations + (sequences * COLUMNS.size + columns), tile, mask)


@triton.jit
def compute_head_parameters_backward(
    grad_parameters: tl.tensor,
    grad_traced: tl.tensor,
    preactivations: tl.tensor,
    parameters: tl.tensor,
    first_slot: tl.tensor,
    grad_preactivations: tl.tensor,
    active_count: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Store ``grad_preactivations`` [active_count, C], plus ``grad_traced`` unless that is None."""
    COLUMNS: tl.constexpr = CONFIG.columns
    SLOTS: tl.constexpr = CONFIG.checkpoint_interval * CONFIG.block_batch
    for column_start in range(0, COLUMNS.size, CONFIG.block_features):
        sequences, columns, mask = make_feature_tile(column_start, active_count, COLUMNS.size, CONFIG)
        offsets = sequences * COLUMNS.size + columns
        grad_offsets = get_parameter_offsets(sequences, columns, CONFIG.block_batch, COLUMNS)
        grad = activate_head_parameters_backward(
            tl.load(grad_parameters + grad_offsets, mask, 0),
            tl.load(preactivations + offsets, mask, 0),
            tl.load(
                parameters + get_parameter_offsets(first_slot + sequences, columns, SLOTS, COLUMNS), mask, 0
            ),
            columns,
            COLUMNS,
        )
        if grad_traced is not None:
            grad += tl.load(grad_traced + offsets, mask, 0)
        tl.store(grad_preactivations + offsets, grad, mask)
