"""The NTM's eager and `torch.compile` baseline, optimized for speed.

The input and output layers are outside the loop, a controller layer is one GEMM, and the memory is
stored as [M, N] so that inner loops are long. It covers the paper's controllers: LSTM and feedforward.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ntm.nn import NTM
from fused_ntm.reference.cells import apply_lstm_cell
from fused_ntm.reference.memory import apply_circular_shift, interpolate_weights, sharpen_weights
from fused_ntm.reference.ntm import activate_head_parameters
from fused_ntm_kernels.interface import NTMShape

EPS = 1e-8


class State(NamedTuple):
    memory: Tensor  # [B, M, N]
    weights: Tensor  # [B, H, N]
    reads: Tensor  # [B, Hr·M]
    hidden_states: tuple[Tensor, ...]  # [B, U] for each LSTM layer
    cell_states: tuple[Tensor, ...]


class Weights(NamedTuple):
    """Matrices are [in, out]."""

    input: Tensor
    matrices: tuple[Tensor, ...]  # each layer's, on [its input; its hidden state], then the heads'
    biases: tuple[Tensor, ...]
    output: Tensor
    output_bias: Tensor
    initial_state: State  # without the batch axis


def arrange_weights(ntm: NTM) -> Weights:
    """The module's parameters in the baselines' layout. Gradients flow back to them."""
    if ntm.controller_kind not in ("lstm", "feedforward") or ntm.output is None:
        raise ValueError(f"ntm must have an LSTM or feedforward controller and an output layer, got {ntm}")
    is_recurrent = ntm.shape.cell.is_recurrent
    parameters, matrices, biases = iter(ntm.controller.get_weights()), [], []
    for _ in range(ntm.num_layers):
        matrix, bias = next(parameters).T, next(parameters)
        if is_recurrent:
            matrix, bias = torch.cat([matrix, next(parameters).T]), bias + next(parameters)
        matrices.append(matrix)
        biases.append(bias)
    input, matrices[0] = matrices[0][: ntm.input_size], matrices[0][ntm.input_size :]
    hidden_states, cell_states = [tensor.unbind() for tensor in ntm.controller.get_learned_state()] or [
        (),
        (),
    ]
    return Weights(
        input,
        tuple(matrix.contiguous() for matrix in (*matrices, ntm.heads.weight.T)),
        (*biases, ntm.heads.bias),
        ntm.output.weight.T,
        ntm.output.bias,
        State(
            ntm.initial_memory.T,
            ntm.initial_weights.softmax(-1),
            ntm.initial_reads.flatten(),
            hidden_states,
            cell_states,
        ),
    )


def _multiply_batches(left: Tensor, right: Tensor) -> Tensor:
    """Inductor cannot fuse `bmm` with adjacent ops, so for up to two rows it becomes a multiply and sum."""
    if torch.compiler.is_compiling() and left.shape[1] <= 2:
        return (left.unsqueeze(-1) * right.unsqueeze(1)).sum(2)
    return torch.bmm(left, right)


def run_step(
    shape: NTMShape, matrices: tuple[Tensor, ...], biases: tuple[Tensor, ...], state: State
) -> tuple[Tensor, State]:
    """The controller's output and the next state. ``biases[0]`` includes this step's input projection."""
    layer_output, hidden_states, cell_states = state.reads, [], []
    for layer in range(shape.num_layers):
        if state.cell_states:
            gates = torch.addmm(
                biases[layer], torch.cat([layer_output, state.hidden_states[layer]], 1), matrices[layer]
            )
            layer_output, cell_state = apply_lstm_cell(gates, state.cell_states[layer])
            hidden_states.append(layer_output)
            cell_states.append(cell_state)
        else:
            layer_output = torch.addmm(biases[layer], layer_output, matrices[layer]).tanh()
    head_parameters = torch.addmm(biases[-1], layer_output, matrices[-1])
    heads = activate_head_parameters(
        head_parameters, shape.num_heads, shape.num_write_heads, shape.memory_width, shape.num_shifts
    )

    memory = state.memory
    key = heads.key * (heads.beta * torch.rsqrt((heads.key * heads.key).sum(-1) + EPS)).unsqueeze(-1)
    row_scale = torch.rsqrt((memory * memory).sum(1, keepdim=True) + EPS)
    content = torch.softmax(_multiply_batches(key, memory) * row_scale, -1)
    weights = sharpen_weights(
        apply_circular_shift(interpolate_weights(content, state.weights, heads.gate), heads.shift),
        heads.gamma,
    )
    read_weights, write_weights = weights.split([shape.num_read_heads, shape.num_write_heads], 1)
    reads = _multiply_batches(read_weights, memory.mT).flatten(1)

    if shape.num_write_heads == 1:
        memory = torch.addcmul(memory, write_weights, heads.add.mT - heads.erase.mT * memory)
    else:
        for head_weights, erase in zip(write_weights.split(1, 1), heads.erase.mT.split(1, 2)):
            memory = memory * (1 - erase * head_weights)
        memory = memory + _multiply_batches(heads.add.mT, write_weights)
    return layer_output, State(memory, weights, reads, tuple(hidden_states), tuple(cell_states))


def run_sequence(
    ntm: NTM,
    input: Tensor,
    step_function: Callable[..., tuple[Tensor, State]] = run_step,
    trace: bool = False,
) -> list[Tensor]:
    """The output [T, B, output_size], and with ``trace`` the read and write heads' weights."""
    weights, shape = arrange_weights(ntm), ntm.shape

    def repeat_over_batch(tensor: Tensor) -> Tensor:
        # The initial state must match later ones in strides and requires_grad, or the step compiles twice.
        repeated = tensor.repeat(input.shape[1], *[1] * tensor.dim())
        return repeated.requires_grad_() if torch.is_grad_enabled() else repeated

    memory, previous, reads = map(repeat_over_batch, weights.initial_state[:3])
    hidden_states, cell_states = (
        tuple(map(repeat_over_batch, layers))
        for layers in (weights.initial_state.hidden_states, weights.initial_state.cell_states)
    )
    state = State(memory, previous, reads, hidden_states, cell_states)
    layer_outputs, all_reads, all_weights = [], [], []
    for input_projection in torch.nn.functional.linear(input, weights.input.T, weights.biases[0]).unbind():
        layer_output, state = step_function(
            shape, weights.matrices, (input_projection, *weights.biases[1:]), state
        )
        layer_outputs.append(layer_output)
        all_reads.append(state.reads)
        all_weights += [state.weights] * trace
    features = torch.cat([torch.stack(layer_outputs), torch.stack(all_reads)], -1)
    output = torch.nn.functional.linear(features, weights.output.T, weights.output_bias)
    if trace:
        return [output, *torch.stack(all_weights).split([shape.num_read_heads, shape.num_write_heads], 2)]
    return [output]
