"""One LSTM or GRU layer over a batch of sequences, in packed rows."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from fused_ntm.reference.cells import CELL_FORMULAS
from fused_ntm.reference.dtypes import cast_tensor, disable_autocast, get_compute_dtype
from fused_ntm.reference.ntm import StateTensors, unroll_steps
from fused_ntm_kernels.interface import CellSpec


def run_recurrent_step(
    cell: CellSpec,
    weight_hh: Tensor,
    bias_hh: Tensor | None,
    weight_hr: Tensor | None,
    input_gates: Tensor,
    state: StateTensors,
) -> tuple[Sequence[Tensor], StateTensors]:
    """The step's ``(output,)`` and the new ``state``: ``(h, c)``, or ``(h,)`` without a cell state."""
    hidden_gates = linear(state[0], weight_hh, bias_hh)
    hidden, *cell_state = CELL_FORMULAS[cell.cell_type](input_gates, hidden_gates, *state)
    hidden = hidden if weight_hr is None else linear(hidden, weight_hr)
    return (hidden,), (hidden, *cell_state)


def reverse_sequences(rows: Tensor, batch_sizes: list[int]) -> Tensor:
    """The packed ``rows``, with each sequence reversed within its length."""
    if batch_sizes[0] == batch_sizes[-1]:
        return rows.unflatten(0, (len(batch_sizes), batch_sizes[0])).flip(0).flatten(0, 1)
    is_active = torch.arange(batch_sizes[0], device="cpu") < torch.tensor(
        batch_sizes, device="cpu"
    ).unsqueeze(1)
    row_indices = is_active.flatten().cumsum(0).view_as(is_active) - 1
    reversed_steps = is_active.sum(0) - is_active.cumsum(0)
    return rows[row_indices.gather(0, reversed_steps)[is_active]]


def run_rnn_layer(
    cell: CellSpec,
    input: Tensor,
    batch_sizes: list[int],
    reset: Tensor | None,
    initial_state: StateTensors,
    parameters: Sequence[Sequence[Tensor | None]],
) -> tuple[Tensor, StateTensors]:
    """Run all steps of all directions, in the compute dtype.

    Args:
        cell: a recurrent cell
        input: [R, I], packed rows
        batch_sizes: the number of rows at each step
        reset: [R] bool, true where a sequence starts the step from a zero state
        initial_state: h [D, B, P] and, if the cell has one, c [D, B, U]
        parameters: for each direction, weight_ih, weight_hh, bias_ih, bias_hh and weight_hr. The last
            three may be None.

    Returns:
        The output [R, D·P] and the final state.
    """
    compute_dtype, outputs, final_states = get_compute_dtype(input.dtype), [], []
    with disable_autocast(input):
        for direction, tensors in enumerate(parameters):
            weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = [
                cast_tensor(tensor, compute_dtype) for tensor in tensors
            ]
            gates = linear(cast_tensor(input, compute_dtype), weight_ih, bias_ih)
            gates = reverse_sequences(gates, batch_sizes) if direction else gates
            state = tuple([tensor[direction] for tensor in initial_state])
            reset_state = tuple([torch.zeros_like(tensor) for tensor in state])
            run_step = partial(run_recurrent_step, cell, weight_hh, bias_hh, weight_hr)
            (output,), state = unroll_steps(run_step, gates, batch_sizes, state, reset, reset_state, 1)
            outputs.append(reverse_sequences(output, batch_sizes) if direction else output)
            final_states.append(state)
    return torch.cat(outputs, 1), tuple([torch.stack(tensors) for tensors in zip(*final_states)])
