"""The kernels of the cell ops: the pointwise part of one step."""

from collections.abc import Sequence

from torch import Tensor

from fused_ntm_kernels.cpu.cells.dispatch import (
    CellArguments,
    CellBackwardArguments,
    apply_cell,
    apply_cell_backward,
)
from fused_ntm_kernels.cpu.runtime.launch import Kernel, select_worker_count
from fused_ntm_kernels.cpu.runtime.worker import Worker, get_work_range

_WORK_PER_HIDDEN_UNIT = 100  # multiply-adds


@Kernel
def _cell_forward(
    worker: Worker, cell_type: int, batch_size: int, hidden_size: int, arguments: CellArguments
) -> None:
    begin, end = get_work_range(worker, batch_size)
    apply_cell(cell_type, hidden_size, arguments, begin, end)


@Kernel
def _cell_backward(
    worker: Worker, cell_type: int, batch_size: int, hidden_size: int, arguments: CellBackwardArguments
) -> None:
    begin, end = get_work_range(worker, batch_size)
    apply_cell_backward(cell_type, hidden_size, arguments, begin, end)


def launch_cell_forward(
    cell_type: int,
    gates: Tensor,
    hidden_gates: Tensor,
    state: Tensor,
    hidden: Tensor,
    cell_intermediate: Tensor,
) -> None:
    """See `Kernels.launch_cell_forward`. The gates are [B, G·U], and the other tensors [B, U]."""
    batch_size, hidden_size = state.shape
    num_workers = select_worker_count(batch_size, batch_size * hidden_size * _WORK_PER_HIDDEN_UNIT)
    arguments = cell_type, batch_size, hidden_size, gates, hidden_gates, state, hidden, cell_intermediate
    _cell_forward(gates.dtype, num_workers, arguments)


def launch_cell_backward(
    cell_type: int,
    gates: Tensor,
    state: Tensor,
    cell_intermediate: Tensor,
    grad_hidden: Tensor,
    grad_cell: Tensor | None,
    grads: Sequence[Tensor],
) -> None:
    """See `Kernels.launch_cell_backward`. Gates and their gradients are [B, G·U], and the others [B, U]."""
    batch_size, hidden_size = state.shape
    num_workers = select_worker_count(batch_size, batch_size * hidden_size * _WORK_PER_HIDDEN_UNIT)
    inputs = gates, state, cell_intermediate, grad_hidden, grad_cell
    _cell_backward(gates.dtype, num_workers, (cell_type, batch_size, hidden_size, *inputs, *grads))
