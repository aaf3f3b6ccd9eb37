"""The matmul of one CTA's few sequences with a weight matrix, which is loaded once for all of them.

Lanes run along the outputs and warps along the inputs, so the loop has only loads and fused multiply-adds.
The warps store *partial sums* [sequences, block_inputs, output_size], and the stage after the next barrier
adds them as it loads them. Only the first ``active_count`` sequences are computed.
"""

import triton
import triton.language as tl


@triton.jit
def _load_weights(
    weights: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    mask: tl.tensor,
    ROWS: tl.constexpr,
    MATMUL: tl.constexpr,
) -> tl.tensor:
    """The tile of ROWS rows from ``weights[first_row, first_column]``."""
    outputs = first_column + tl.arange(0, MATMUL.block_outputs)[None, :]
    pointers = weights + (tl.arange(0, ROWS)[:, None].to(tl.int64) * MATMUL.output_size + outputs)
    pointers += tl.cast(first_row, tl.int64) * MATMUL.output_size
    return tl.load(pointers, (outputs < MATMUL.output_size) & mask, 0)


@triton.jit
def load_resident_tiles(weights: tl.tensor, MATMUL: tl.constexpr) -> tl.tuple:
    """The first tiles of ``weights``, which the caller keeps in registers for all steps."""
    ROWS: tl.constexpr = MATMUL.tile_rows
    TILE_COUNT: tl.constexpr = MATMUL.resident_tiles
    tiles = ()
    for index in tl.static_range(TILE_COUNT):
        tiles += (_load_weights(weights, index * ROWS, 0, True, ROWS, MATMUL),)
    return tiles


@triton.jit
def _multiply_tile(
    total: tl.tensor,
    weight: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    active_count: tl.tensor,
) -> tl.tensor:
    """``total`` plus the partial sums of ``inputs[:active_count, :rows] @ weight``."""
    BLOCK_BATCH: tl.constexpr = total.shape[0]
    sequences = tl.arange(0, BLOCK_BATCH)[:, None, None]
    pointers = inputs + tl.arange(0, weight.shape[0])[:, None]
    for sequence in tl.static_range(BLOCK_BATCH):
        terms = weight * tl.load(pointers + sequence * stride, mask & (sequence < active_count), 0)
        terms = tl.reshape(terms, weight.shape[0] // total.shape[1], total.shape[1], total.shape[2])
        total = tl.where(sequences == sequence, total + tl.sum(terms, 0, keep_dims=True), total)
    return total


@triton.jit
def _accumulate_term(
    total: tl.tensor, term: tl.tuple, first_column: tl.tensor, active_count: tl.tensor, MATMUL: tl.constexpr
) -> tl.tensor:
    """Only the last tile, which is smaller, needs a mask on its rows. It is loaded first."""
    ROWS: tl.constexpr = MATMUL.tile_rows
    TAIL_ROWS: tl.constexpr = MATMUL.tail_rows
    TAIL_START: tl.constexpr = MATMUL.input_size // ROWS * ROWS
    inputs, stride, weights, resident_weights = term
    if TAIL_ROWS:
        tail_mask = tl.arange(0, TAIL_ROWS)[:, None] < MATMUL.input_size - TAIL_START
        tail = _load_weights(weights, TAIL_START, first_column, tail_mask, TAIL_ROWS, MATMUL)
    for first_row in range(len(resident_weights) * ROWS, TAIL_START, ROWS):
        weight = _load_weights(weights, first_row, first_column, True, ROWS, MATMUL)
        total = _multiply_tile(total, weight, inputs + first_row, stride, True, active_count)
    for index in tl.static_range(len(resident_weights)):
        total = _multiply_tile(
            total, resident_weights[index], inputs + index * ROWS, stride, True, active_count
        )
    if TAIL_ROWS:
        total = _multiply_tile(total, tail, inputs + TAIL_START, stride, tail_mask, active_count)
    return total


@triton.jit
def store_partial_sums(
    sums: tl.tensor,
    addends: tl.tuple,
    term: tl.tuple,
    second_term: tl.tuple,
    active_count: tl.tensor,
    MATMUL: tl.constexpr,
    SECOND_MATMUL: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
) -> None:
    """Stores the partial sums of ``sum(addends) + term + second_term``; the last may be None.

    A term is ``(input pointer, input's sequence stride, weight pointer, resident tiles)``. An addend is
    ``(pointer, sequence stride)``. Loading the addends here hides their latency behind the weights'.
    """
    BLOCK_INPUTS: tl.constexpr = MATMUL.block_inputs
    BLOCK_OUTPUTS: tl.constexpr = MATMUL.block_outputs
    # Loads and stores are 2-D. In 3-D, Triton would spread the warps over the sequences, unlike the weights.
    rows = tl.arange(0, BLOCK_BATCH * BLOCK_INPUTS)[:, None]
    sequences = rows // BLOCK_INPUTS
    for first_column in range(0, MATMUL.output_size, BLOCK_OUTPUTS):
        outputs = first_column + tl.arange(0, BLOCK_OUTPUTS)[None, :]
        mask = (sequences < active_count) & (outputs < MATMUL.output_size)
        total = tl.full(mask.shape, 0, sums.dtype.element_ty)
        for index in tl.static_range(len(addends)):
            pointers = addends[index][0] + (sequences * addends[index][1] + outputs)
            total += tl.load(pointers, mask & (rows % BLOCK_INPUTS == 0), 0)
        result = _accumulate_term(
            tl.reshape(total, BLOCK_BATCH, BLOCK_INPUTS, BLOCK_OUTPUTS),
            term,
            first_column,
            active_count,
            MATMUL,
        )
        if second_term is not None:
            result = _accumulate_term(result, second_term, first_column, active_count, SECOND_MATMUL)
        tl.store(sums + (rows * MATMUL.output_size + outputs), tl.reshape(result, mask.shape), mask)


@triton.jit
def load_matmul_result(
    sums: tl.tensor, sequences: tl.tensor, outputs: tl.tensor, mask: tl.tensor, MATMUL: tl.constexpr
) -> tl.tensor:
    """A [sequences, outputs] tile of the result whose partial sums are in ``sums``."""
    pointers = sums + (sequences * (MATMUL.block_inputs * MATMUL.output_size) + outputs)
    total = tl.full(mask.shape, 0, sums.dtype.element_ty)
    for index in range(MATMUL.block_inputs):  # LLVM unrolls this much faster than `tl.static_range`
        total += tl.load(pointers + index * MATMUL.output_size, mask, 0)
    return total
