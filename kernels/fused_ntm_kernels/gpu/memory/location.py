"""Location addressing: equations 7 to 9 of the NTM paper (Graves et al., 2014), forward and backward.

All heads are processed together, as the rows of [H, block_weights] tiles. Each sum over the memory's rows
is a pass over the tiles. If one tile spans the memory, the loops are compiled away and nothing is recomputed.

``location`` is a `LocationViews`, and ``indices`` is the result of `make_weight_tile`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fused_ntm_kernels import interface
from fused_ntm_kernels.gpu.memory.content import compute_content_weights
from fused_ntm_kernels.gpu.primitives.softmax import (
    init_online_softmax,
    softmax,
    softmax_backward,
    update_online_softmax,
)
from fused_ntm_kernels.gpu.primitives.tiling import (
    load_sum,
    load_tile,
    make_head_tile,
    make_row_offsets,
    make_weight_tile,
    store_tile,
    sum_pair,
    sync_replicas,
)

SHARPEN_FLOOR = tl.constexpr(interface.SHARPEN_FLOOR)


class LocationViews(NamedTuple):
    """Views of the parameters of location addressing, or of their gradients."""

    gate: tl.tuple  # [H, 1]
    shift: tl.tuple  # [H, S]
    gamma: tl.tuple  # [H, 1]
    previous: tl.tuple  # [H, N] the previous step's weights


@triton.jit
def _load_per_head(view: tl.tuple, column: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    heads, head_mask = make_row_offsets(0, TILING.num_heads, TILING.block_heads)
    return load_tile(view, heads, column, head_mask)


@triton.jit
def interpolate_weights(content: tl.tensor, previous: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """Equation 7: the interpolation of the content weights and the previous weights."""
    return gate * content + (1 - gate) * previous


@triton.jit
def interpolate_weights_backward(
    grad: tl.tensor, content: tl.tensor, previous: tl.tensor, gate: tl.tensor
) -> tl.tuple:
    """Backward of equation 7. The gradient of ``gate`` is not yet summed over the memory's rows."""
    return grad * gate, grad * (1 - gate), grad * (content - previous)


@triton.jit
def _wrap_rows(rows: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """``rows`` modulo N, for ``rows`` >= -S. In Triton, the remainder of a negative number is negative."""
    PAIR: tl.constexpr = min(2, TILING.block_weights)
    wrapped = (rows + (TILING.num_shifts // TILING.num_rows + 1) * TILING.num_rows) % TILING.num_rows
    # Without this hint the lanes would run along the heads, and each tile would change layout. It cannot
    # cause a wrong vector load: a pair that is provably aligned does not wrap.
    return tl.max_contiguous(wrapped, [1, PAIR])


@triton.jit
def apply_circular_shift(
    indices: tl.tuple, content: tl.tuple, location: tl.tuple, TILING: tl.constexpr
) -> tl.tensor:
    """Equation 8: the circular convolution with the shift. Applies equation 7 to what it loads."""
    heads, rows, mask = indices
    gate = _load_per_head(location.gate, 0, TILING)
    shifted = tl.full(mask.shape, 0, gate.dtype)
    for shift_index in tl.range(TILING.num_shifts, loop_unroll_factor=3):
        source_rows = _wrap_rows(rows + (TILING.num_shifts // 2 - shift_index), TILING)
        gated = interpolate_weights(
            load_tile(content, heads, source_rows, mask),
            load_tile(location.previous, heads, source_rows, mask),
            gate,
        )
        shifted += _load_per_head(location.shift, shift_index, TILING) * gated
    return shifted


@triton.jit
def apply_circular_shift_backward(
    grad: tl.tuple, indices: tl.tuple, gated: tl.tensor, shift: tl.tuple, TILING: tl.constexpr
) -> tl.tuple:
    """Backward of equation 8: the gradient of ``gated``, and this tile's term of that of ``shift``."""
    heads, rows, mask = indices
    columns = tl.arange(0, TILING.block_shifts)[None, :]
    grad_gated = tl.full(mask.shape, 0, gated.dtype)
    grad_shift = tl.full((TILING.block_heads, TILING.block_shifts), 0, gated.dtype)
    for shift_index in tl.range(TILING.num_shifts, loop_unroll_factor=3):
        target_rows = _wrap_rows(rows + (shift_index - TILING.num_shifts // 2), TILING)
        grad_target = load_tile(grad, heads, target_rows, mask)
        grad_gated += _load_per_head(shift, shift_index, TILING) * grad_target
        grad_shift = tl.where(
            columns == shift_index, tl.sum(grad_target * gated, 1, keep_dims=True), grad_shift
        )
    return grad_gated, grad_shift


@triton.jit
def _clamp_weights(shifted: tl.tensor) -> tl.tensor:
    return tl.where(shifted < 0, 0, shifted) + SHARPEN_FLOOR  # unlike tl.maximum, this propagates NaN


@triton.jit
def sharpen_weights(shifted: tl.tensor, gamma: tl.tensor) -> tl.tensor:
    """Equation 9, as logits: their softmax is ``shifted ** gamma``, normalized."""
    return gamma * tl.log(_clamp_weights(shifted))


@triton.jit
def sharpen_weights_backward(grad: tl.tensor, shifted: tl.tensor, gamma: tl.tensor) -> tl.tuple:
    """Backward of equation 9: the gradient of ``shifted``, and this tile's term of that of ``gamma``."""
    clamped = _clamp_weights(shifted)
    return tl.where(shifted < 0, 0, gamma * grad / clamped), tl.sum(grad * tl.log(clamped), 1, keep_dims=True)


@triton.jit
def store_shifted_weights(
    logits: tl.tuple, location: tl.tuple, shifted: tl.tuple, TILING: tl.constexpr
) -> None:
    """Equations 5, 7 and 8, for `address_by_location_backward`. The content weights overwrite ``logits``."""
    compute_content_weights(logits, logits, TILING)
    tl.debug_barrier()
    for row_start in range(0, TILING.num_rows, TILING.block_weights):
        indices = make_weight_tile(row_start, TILING)
        store_tile(shifted, *indices, apply_circular_shift(indices, logits, location, TILING))


@triton.jit
def _store_sharpened_weights(
    content: tl.tuple, location: tl.tuple, weights: tl.tuple, TILING: tl.constexpr
) -> None:
    """Equations 7 to 9."""
    gamma = _load_per_head(location.gamma, 0, TILING)
    statistics = init_online_softmax(TILING.block_heads, gamma.dtype)
    logits = tl.full((TILING.block_heads, TILING.block_weights), 0, gamma.dtype)
    for row_start in range(0, TILING.num_rows, TILING.block_weights):
        indices = make_weight_tile(row_start, TILING)
        logits = sharpen_weights(apply_circular_shift(indices, content, location, TILING), gamma)
        statistics = update_online_softmax(statistics, logits, indices[1] < TILING.num_rows, None)
    for row_start in range(0, TILING.num_rows, TILING.block_weights):
        indices = make_weight_tile(row_start, TILING)
        if TILING.block_weights < TILING.num_rows:
            logits = sharpen_weights(apply_circular_shift(indices, content, location, TILING), gamma)
        store_tile(weights, *indices, softmax(logits, indices[1] < TILING.num_rows, statistics))


@triton.jit
def address_by_location(
    logits: tl.tuple, location: tl.tuple, weights: tl.tuple, TILING: tl.constexpr
) -> None:
    """Equations 5 and 7 to 9. Overwrites ``logits``. ``weights`` must not alias ``location.previous``."""
    compute_content_weights(logits, logits, TILING)
    tl.debug_barrier()
    _store_sharpened_weights(logits, location, weights, TILING)


@triton.jit
def recompute_location_backward(
    grads: tl.tuple,
    logits: tl.tuple,
    location: tl.tuple,
    grad_shifted: tl.tuple,
    grad_logits: tl.tuple,
    grad_location: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    """`address_by_location_backward`, with its ``saved_weights`` recomputed from ``logits``.

    They are stored in ``logits``, ``grad_shifted`` and ``grad_logits``.
    """
    store_shifted_weights(logits, location, grad_shifted, TILING)
    _store_sharpened_weights(logits, location, grad_logits, TILING)
    tl.debug_barrier()
    saved_weights = logits, grad_shifted, grad_logits
    address_by_location_backward(
        grads, saved_weights, location, grad_shifted, grad_logits, grad_location, TILING
    )


@triton.jit
def address_by_location_backward(
    grads: tl.tuple,
    saved_weights: tl.tuple,
    location: tl.tuple,
    grad_shifted: tl.tuple,
    grad_logits: tl.tuple,
    grad_location: tl.tuple,
    TILING: tl.constexpr,
) -> None:
    """Backward of `address_by_location`. Stores ``grad_logits`` and ``grad_location``.

    ``grads`` are views that sum to the gradient of the weights, and one may alias ``grad_location.previous``.
    ``saved_weights`` are the views of the content, shifted and sharpened weights. ``grad_shifted`` is
    workspace.
    """
    content_weights, shifted_weights, sharpened_weights = saved_weights
    gamma = _load_per_head(location.gamma, 0, TILING)
    terms = tl.full((TILING.block_heads, TILING.block_weights), 0, gamma.dtype)
    grad, weights = terms, terms
    for row_start in range(0, TILING.num_rows, TILING.block_weights):
        indices = make_weight_tile(row_start, TILING)
        grad, weights = load_sum(grads, *indices), load_tile(sharpened_weights, *indices)
        terms += grad * weights
    mean_grad = tl.sum(terms, 1, keep_dims=True)
    grad_gamma = tl.full(gamma.shape, 0, gamma.dtype)
    for row_start in range(0, TILING.num_rows, TILING.block_weights):
        indices = make_weight_tile(row_start, TILING)
        if TILING.block_weights < TILING.num_rows:
            grad, weights = load_sum(grads, *indices), load_tile(sharpened_weights, *indices)
        grad, grad_gamma_tile = sharpen_weights_backward(
            softmax_backward(grad, weights, mean_grad), load_tile(shifted_weights, *indices), gamma
        )
        sync_replicas(grad)
        store_tile(grad_shifted, *indices, grad)
        grad_gamma += grad_gamma_tile
    tl.debug_barrier()
    grad_gate, grad_shift = _shift_and_interpolate_backward(
        grad_shifted, content_weights, location, grad_logits, grad_location.previous, TILING
    )
    heads, columns, mask = make_head_tile(0, TILING.num_shifts, TILING.block_shifts, TILING)
    store_tile(grad_location.gate, heads, 0, heads < TILING.num_heads, grad_gate)
    store_tile(grad_location.shift, heads, columns, mask, grad_shift)
    store_tile(grad_location.gamma, heads, 0, heads < TILING.num_heads, grad_gamma)


@triton.jit
def _shift_tile_backward(
    grad_shifted: tl.tuple,
    indices: tl.tuple,
    content_weights: tl.tuple,
    location: tl.tuple,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Backward of equations 8 and 7 on one tile. Returns the content weights and four gradients."""
    gate, previous = _load_per_head(location.gate, 0, TILING), load_tile(location.previous, *indices)
    content = load_tile(content_weights, *indices)
    gated = interpolate_weights(content, previous, gate)
    grad_gated, grad_shift = apply_circular_shift_backward(
        grad_shifted, indices, gated, location.shift, TILING
    )
    grad_content, grad_previous, grad_gate = interpolate_weights_backward(grad_gated, content, previous, gate)
    return content, grad_content, grad_previous, grad_gate, grad_shift


@triton.jit
def _shift_and_interpolate_backward(
    grad_shifted: tl.tuple,
    content_weights: tl.tuple,
    location: tl.tuple,
    grad_logits: tl.tuple,
    grad_previous: tl.tuple,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Backward of equations 8, 7 and 5.

    Stores ``grad_logits`` and ``grad_previous``, and returns the gradients of the gate and the shift.
    """
    DTYPE: tl.constexpr = content_weights[0].dtype.element_ty
    zeros = tl.full((TILING.block_heads, TILING.block_weights), 0, DTYPE)
    content, grad_content, grad_previous_tile = zeros, zeros, zeros
    gate_terms, mean_terms = zeros, zeros
    grad_shift = tl.full((TILING.block_heads, TILING.block_shifts), 0, DTYPE)
    for row_start in range(0, TILING.num_rows, TILING.block_weights):
        content, grad_content, grad_previous_tile, grad_gate_tile, grad_shift_tile = _shift_tile_backward(
            grad_shifted, make_weight_tile(row_start, TILING), content_weights, location, TILING
        )
        mean_terms += content * grad_content
        gate_terms += grad_gate_tile
        grad_shift += grad_shift_tile
    mean_grad, grad_gate = sum_pair(mean_terms, gate_terms, 1)
    for row_start in range(0, TILING.num_rows, TILING.block_weights):
        indices = make_weight_tile(row_start, TILING)
        if TILING.block_weights < TILING.num_rows:
            content, grad_content, grad_previous_tile, grad_gate_tile, grad_shift_tile = _shift_tile_backward(
                grad_shifted, indices, content_weights, location, TILING
            )
        store_tile(grad_logits, *indices, softmax_backward(grad_content, content, mean_grad))
        store_tile(grad_previous, *indices, grad_previous_tile)
    return grad_gate, grad_shift
