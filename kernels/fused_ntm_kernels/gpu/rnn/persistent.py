"""Device functions of the persistent kernels, which keep the weights and state in registers.

The kernels are `rnn_persistent_forward_kernel` in forward.py and `rnn_persistent_backward_kernel` in
backward.py. Grid axis 0 is the block of sequences, and axis 1 the program within the block's group. A step's
latency is the exchange, the matmul and the cell. Its loads are issued a step ahead. Its stores, and the
computation of later steps' rows, come between sending and waiting.

Tiles are [sequences * units]. A flat tile has only one layout, so Triton inserts no layout conversion.
The time loops are ``while`` loops: in a ``for`` loop, Triton reloads the weights from shared memory.
"""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.primitives.exchange import fill_with_nan, finish_exchange
from fused_ntm_kernels.gpu.rnn.step import HAS_CELL_STATE, HAS_HIDDEN, get_state_rows, get_step_rows, has_flag


@triton.jit
def get_tile_rows(CONFIG: tl.constexpr) -> tl.tensor:
    """For each element of a tile, the index of its sequence in the block."""
    return tl.arange(0, CONFIG.block_batch * CONFIG.units_per_program) // CONFIG.units_per_program


@triton.jit
def get_unit_indices(CONFIG: tl.constexpr) -> tl.tensor:
    """For each element of a tile, the index of its hidden unit."""
    unit_indices = tl.arange(0, CONFIG.block_batch * CONFIG.units_per_program) % CONFIG.units_per_program
    # The hint prevents a vectorized layout.
    return tl.max_contiguous(tl.program_id(1) * CONFIG.units_per_program + unit_indices, 1)


@triton.jit
def locate_step(block: tl.tuple, step: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The *location* of a step: its packed rows, and the mask of the tile's elements that it has."""
    rows, active = get_step_rows(block, step)
    return rows, active & (get_unit_indices(CONFIG) < CONFIG.hidden_size)


@triton.jit
def _locate_state(block: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    rows, in_batch = get_state_rows(block)
    offsets = rows * CONFIG.hidden_size + get_unit_indices(CONFIG)
    return offsets, in_batch & (get_unit_indices(CONFIG) < CONFIG.hidden_size)


@triton.jit
def load_state(state: tl.tuple, block: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    offsets, mask = _locate_state(block, CONFIG)
    hidden = tl.load(state.hidden + offsets, mask & has_flag(block, HAS_HIDDEN), 0)
    return hidden, tl.load(state.cell + offsets, mask & has_flag(block, HAS_CELL_STATE), 0)


@triton.jit
def store_state(
    state: tl.tuple, hidden: tl.tensor, cell_state: tl.tensor, block: tl.tuple, CONFIG: tl.constexpr
) -> None:
    offsets, mask = _locate_state(block, CONFIG)
    tl.store(state.hidden + offsets, hidden, mask)
    if CONFIG.cell.has_cell_state:
        tl.store(state.cell + offsets, cell_state, mask)


@triton.jit
def invalidate_on_timeout(
    exchange: tl.tuple,
    status: tl.tensor,
    block: tl.tuple,
    num_tokens: tl.tensor,
    token_tensors: tl.tuple,
    WIDTHS: tl.constexpr,
    state: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """After a timeout, fill ``state`` and each of ``token_tensors`` [R, D, WIDTHS[i] * U] with NaN."""
    block_count = tl.cdiv(block.batch_size, CONFIG.block_batch) * block.direction_count
    if finish_exchange(exchange, status, block_count * CONFIG.group_size):
        row_size = block.direction_count.to(tl.int64) * CONFIG.hidden_size
        for index in tl.static_range(len(token_tensors)):
            fill_with_nan(token_tensors[index], num_tokens * row_size * WIDTHS[index])
        for index in tl.static_range(2 if CONFIG.cell.has_cell_state else 1):
            fill_with_nan(state[index], block.batch_size * row_size)
