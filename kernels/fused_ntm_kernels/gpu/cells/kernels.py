"""The kernels of the pointwise part of one recurrent step, as in `lstm_cell` and `gru_cell`."""

from collections.abc import Sequence
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from fused_ntm_kernels.gpu.cells.dispatch import apply_cell, apply_cell_backward, load_gates, store_gates
from fused_ntm_kernels.gpu.runtime.launch import launch_kernel
from fused_ntm_kernels.interface import CELL_SPECS

BLOCK = 128  # one element per thread, which avoids all layout conversions


@triton.jit
def _make_offsets(
    batch_size: tl.tensor, hidden_size: tl.tensor, G: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's offsets in a [B, U] tensor and in the first gate of a [B, G·U] one, and their mask."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    batch_indices = offsets // hidden_size
    return offsets, offsets + batch_indices * hidden_size * (G - 1), batch_indices < batch_size


@triton.jit(do_not_specialize=["batch_size"])
def cell_forward_kernel(
    gates: tl.tensor,
    hidden_gates: tl.tensor,
    state: tl.tensor,
    hidden: tl.tensor,
    cell_intermediate: tl.tensor,
    batch_size: tl.tensor,
    hidden_size: tl.tensor,
    CELL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    G: tl.constexpr = CELL.gate_count
    offsets, gate_offsets, mask = _make_offsets(batch_size, hidden_size, G, BLOCK)
    new_hidden, new_state, activated_gates, intermediate = apply_cell(
        load_gates(gates + gate_offsets, hidden_size, mask, G),
        load_gates(hidden_gates + gate_offsets, hidden_size, mask, G),
        tl.load(state + offsets, mask, 0),
        CELL,
    )
    tl.debug_barrier()  # the gates are activated in place
    store_gates(gates + gate_offsets, hidden_size, mask, activated_gates)
    tl.store(hidden + offsets, new_hidden, mask)
    tl.store(cell_intermediate + offsets, new_state if CELL.has_cell_state else intermediate, mask)


@triton.jit(do_not_specialize=["batch_size"])
def cell_backward_kernel(
    gates: tl.tensor,
    state: tl.tensor,
    cell_intermediate: tl.tensor,
    grad_hidden: tl.tensor,
    grad_cell_state: tl.tensor,
    grad_input_gates: tl.tensor,
    grad_hidden_gates: tl.tensor,
    grad_state: tl.tensor,
    batch_size: tl.tensor,
    hidden_size: tl.tensor,
    CELL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    G: tl.constexpr = CELL.gate_count
    offsets, gate_offsets, mask = _make_offsets(batch_size, hidden_size, G, BLOCK)
    activated_gates = load_gates(gates + gate_offsets, hidden_size, mask, G)
    previous_state = tl.load(state + offsets, mask, 0)
    grad = tl.load(grad_hidden + offsets, mask, 0)
    grad_new_state = (
        tl.zeros_like(grad) if grad_cell_state is None else tl.load(grad_cell_state + offsets, mask, 0)
    )
    intermediate = previous_state if CELL.has_cell_state else tl.load(cell_intermediate + offsets, mask, 0)
    input_gate_grads, hidden_gate_grads, grad_previous_state = apply_cell_backward(
        grad, grad_new_state, activated_gates, intermediate, previous_state, CELL
    )
    if CELL.has_separate_hidden_gates:
        store_gates(grad_hidden_gates + gate_offsets, hidden_size, mask, hidden_gate_grads)
    store_gates(grad_input_gates + gate_offsets, hidden_size, mask, input_gate_grads)
    tl.store(grad_state + offsets, grad_previous_state, mask)


@lru_cache(maxsize=256)
def _get_grid(numel: int) -> tuple[int]:
    return (triton.cdiv(numel, BLOCK),)


def launch_cell_forward(
    cell_type: int,
    gates: Tensor,
    hidden_gates: Tensor,
    state: Tensor,
    hidden: Tensor,
    cell_intermediate: Tensor,
) -> None:
    """See `Kernels.launch_cell_forward`. The gates are [B, G·U], and the other tensors [B, U]."""
    arguments = gates, hidden_gates, state, hidden, cell_intermediate, *state.shape
    launch_kernel(cell_forward_kernel, _get_grid(state.numel()), *arguments, CELL_SPECS[cell_type], BLOCK)


def launch_cell_backward(
    cell_type: int,
    gates: Tensor,
    state: Tensor,
    cell_intermediate: Tensor,
    grad_hidden: Tensor,
    grad_cell_state: Tensor | None,
    grads: Sequence[Tensor],
) -> None:
    """See `Kernels.launch_cell_backward`. Gates and their gradients are [B, G·U], and the rest [B, U]."""
    arguments = gates, state, cell_intermediate, grad_hidden, grad_cell_state, *grads, *state.shape
    launch_kernel(cell_backward_kernel, _get_grid(state.numel()), *arguments, CELL_SPECS[cell_type], BLOCK)
