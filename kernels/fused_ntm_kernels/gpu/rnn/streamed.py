"""Device functions of the streamed kernels, which load the weights from L2 at each step and take any size.

The kernels are `rnn_streamed_forward_kernel` in forward.py and `rnn_streamed_backward_kernel` in
backward.py. They run *stages*: one for each step, or two with a projection. A stage needs every unit of the
previous stage, through global memory. So either one program has all units and runs all stages, or the units
are partitioned over programs and each stage is a launch.

Tiles are [sequences, units], so a value per sequence has shape [sequences, 1].
"""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.rnn.step import load_reset, make_operand


@triton.jit
def make_columns(column_start: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * CONFIG.units_per_program + column_start + tl.arange(0, CONFIG.block_n)[None, :]


@triton.jit
def is_continuing(block: tl.tuple, rows: tl.tensor, active: tl.tensor) -> tl.tensor:
    """The active sequences that are not reset at these rows."""
    # The one-element sum hides the 8-bit load. Triton selects a matmul's layout by the narrowest load that
    # it depends on, and then fails to compile a float64 matmul.
    return active & (tl.sum(load_reset(block, rows, active).to(tl.int32), 1, keep_dims=True) == 0)


@triton.jit
def select_state_sources(
    current: tl.tensor,
    initial: tl.tensor,
    state_rows: tl.tensor,
    has_started: tl.tensor,
    mask: tl.tensor,
    has_initial: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """The sources of a state: ``current`` once a sequence has started, else ``initial``, if any."""
    sources = ((current, mask & has_started),)
    if initial is not None:
        sources += ((initial + state_rows * WIDTH, mask & ~has_started & has_initial),)
    return sources


@triton.jit
def load_sources(sources: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A *source* is a pointer to each sequence's row, and a mask. A row that no source has is zero."""
    values = tl.load(sources[0][0] + columns, sources[0][1] & (columns < WIDTH), 0)
    if len(sources) == 2:  # AMD's compiler fails on a `where` between two tensors' pointers
        values += tl.load(sources[1][0] + columns, sources[1][1] & (columns < WIDTH), 0)
    return values


@triton.jit
def accumulate_matmuls(
    totals: tl.tuple,
    left: tl.tuple,
    matrix: tl.tensor,
    columns: tl.tensor,
    K_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_MAJOR: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Add ``left @ matrix`` to ``totals``, where ``matrix`` has a [K_SIZE, WIDTH] part for each of them."""
    STRIDE_K: tl.constexpr = 1 if COLUMN_MAJOR else len(totals) * WIDTH
    STRIDE_N: tl.constexpr = K_SIZE if COLUMN_MAJOR else 1
    # The same number of bytes is in flight for one accumulator as for four.
    BLOCK_K: tl.constexpr = CONFIG.block_k * (4 if len(totals) == 1 else 1)
    k_offsets = tl.arange(0, BLOCK_K)
    pointers = matrix + k_offsets[:, None] * STRIDE_K + columns.to(tl.int64) * STRIDE_N
    for k_start in range(0, K_SIZE, BLOCK_K):
        values = make_operand(load_sources(left, k_start + k_offsets[None, :], K_SIZE), matrix, CONFIG)
        mask = (k_start + k_offsets[:, None] < K_SIZE) & (columns < WIDTH)
        sums = ()
        for part in tl.static_range(len(totals)):
            weights = make_operand(tl.load(pointers + part * WIDTH * STRIDE_N, mask, 0), matrix, CONFIG)
            sums += (
                tl.dot(
                    values,
                    weights,
                    totals[part],
                    input_precision=CONFIG.input_precision,
                    out_dtype=totals[part].dtype,
                ),
            )
        totals = sums
        pointers += BLOCK_K * STRIDE_K
    return totals


@triton.jit
def compute_matmul_tile(
    left_rows: tl.tensor,
    mask: tl.tensor,
    matrix: tl.tensor,
    columns: tl.tensor,
    K_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_MAJOR: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The ``columns`` of ``left_rows @ matrix``, for a [K_SIZE, WIDTH] matrix."""
    COMPUTE_DTYPE: tl.constexpr = tl.float64 if left_rows.dtype.element_ty == tl.float64 else tl.float32
    zeros = tl.full((CONFIG.block_batch, CONFIG.block_n), 0, COMPUTE_DTYPE)
    return accumulate_matmuls(
        (zeros,), ((left_rows, mask),), matrix, columns, K_SIZE, WIDTH, COLUMN_MAJOR, CONFIG
    )[0]
