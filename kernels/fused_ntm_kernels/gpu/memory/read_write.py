"""Reading and writing one memory tile: equations 2 to 4 of the NTM paper (Graves et al., 2014)."""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.primitives.tiling import (
    load_sum,
    load_tile,
    make_column_offsets,
    make_row_offsets,
    store_head_scores,
    sum_pair,
)


@triton.jit
def read_memory(
    memory: tl.tensor, row_start: tl.tensor, weights: tl.tuple, reads: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """Equation 2: ``reads`` [H, M] plus the weighted sum of this tile's rows."""
    rows, row_mask = make_row_offsets(row_start, TILING.num_rows, TILING.block_rows)
    heads = tl.arange(0, TILING.block_heads)[:, None]
    for head in range(TILING.num_heads):
        partial_sum = tl.sum(load_tile(weights, head, rows, row_mask) * memory, 0, keep_dims=True)
        reads += tl.where(heads == head, partial_sum, 0)
    return reads


@triton.jit
def read_memory_backward(
    grad_reads: tl.tuple,
    memory: tl.tensor,
    row_start: tl.tensor,
    weights: tl.tuple,
    grad_weights: tl.tuple,
    grad_memory: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Backward of equation 2. Returns the ``grad_memory`` tile plus this function's term.

    Stores these rows of ``grad_weights``. ``grad_reads`` are views that sum to the gradient of the reads.
    """
    rows, row_mask = make_row_offsets(row_start, TILING.num_rows, TILING.block_rows)
    columns, column_mask = make_column_offsets(0, TILING.width, TILING.block_width)
    heads = tl.arange(0, TILING.block_heads)[None, :]
    scores = tl.full((TILING.block_rows, TILING.block_heads), 0, memory.dtype)
    for head in range(TILING.num_heads):
        grad = load_sum(grad_reads, head, columns, column_mask)
        grad_memory += load_tile(weights, head, rows, row_mask) * grad
        scores = tl.where(heads == head, tl.sum(memory * grad, 1, keep_dims=True), scores)
    store_head_scores(grad_weights, row_start, scores, TILING)
    return grad_memory


@triton.jit
def _load_outer_factors(
    row_start: tl.tensor, weights: tl.tuple, vectors: tl.tuple, head: tl.tensor, TILING: tl.constexpr
) -> tl.tuple:
    """One head's weights [rows, 1] and its erase or add vector [1, M]."""
    return (
        load_tile(weights, head, *make_row_offsets(row_start, TILING.num_rows, TILING.block_rows)),
        load_tile(vectors, head, *make_column_offsets(0, TILING.width, TILING.block_width)),
    )


@triton.jit
def _erase_tile(
    memory: tl.tensor,
    row_start: tl.tensor,
    weights: tl.tuple,
    erase: tl.tuple,
    head_count: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Equation 3, for the first ``head_count`` heads."""
    for head in range(head_count):
        weight, vector = _load_outer_factors(row_start, weights, erase, head, TILING)
        memory *= 1 - weight * vector
    return memory


@triton.jit
def write_memory(
    memory: tl.tensor,
    row_start: tl.tensor,
    weights: tl.tuple,
    erase: tl.tuple,
    add: tl.tuple,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Equations 3 and 4: all heads erase, then all heads add. ``erase`` may be None."""
    if erase is not None:
        memory = _erase_tile(memory, row_start, weights, erase, TILING.num_heads, TILING)
    for head in range(TILING.num_heads):
        weight, vector = _load_outer_factors(row_start, weights, add, head, TILING)
        memory += weight * vector
    return memory


@triton.jit
def write_memory_backward(
    grad: tl.tensor,
    memory: tl.tensor,
    row_start: tl.tensor,
    weights: tl.tuple,
    erase: tl.tuple,
    add: tl.tuple,
    grad_weights: tl.tuple,
    grad_erase: tl.tensor,
    grad_add: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Backward of equations 3 and 4. Stores these rows of ``grad_weights``.

    Returns the gradient of ``memory``, and ``grad_erase`` and ``grad_add`` [H, M] plus this tile's terms.
    """
    heads = tl.arange(0, TILING.block_heads)
    scores = tl.full((TILING.block_rows, TILING.block_heads), 0, memory.dtype)
    suffix = grad  # times the later heads' erase factors. A factor can be 0, so none is divided out.
    for head in range(TILING.num_heads - 1, -1, -1):
        weight, add_vector = _load_outer_factors(row_start, weights, add, head, TILING)
        grad_weight = grad * add_vector
        if erase is None:
            grad_add_tile = tl.sum(grad * weight, 0, keep_dims=True)
        else:
            erase_vector = load_tile(erase, head, *make_column_offsets(0, TILING.width, TILING.block_width))
            grad_outer = -suffix * _erase_tile(memory, row_start, weights, erase, head, TILING)
            grad_weight += grad_outer * erase_vector
            suffix *= 1 - weight * erase_vector
            grad_erase_tile, grad_add_tile = sum_pair(grad_outer * weight, grad * weight, 0)
            grad_erase += tl.where(heads[:, None] == head, grad_erase_tile, 0)
        grad_add += tl.where(heads[:, None] == head, grad_add_tile, 0)
        scores = tl.where(heads[None, :] == head, tl.sum(grad_weight, 1, keep_dims=True), scores)
    store_head_scores(grad_weights, row_start, scores, TILING)
    return suffix, grad_erase, grad_add
