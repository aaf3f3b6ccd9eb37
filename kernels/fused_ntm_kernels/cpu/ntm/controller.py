"""One time step of all the controller's layers for a group of sequences, forward and backward."""

from typing import NamedTuple

from fused_ntm_kernels.cpu.ntm.config import GradientsArgument, NTMConfig, SavedArgument
from fused_ntm_kernels.cpu.ntm.state import GroupState
from fused_ntm_kernels.cpu.ntm.weights import (
    HIDDEN,
    INPUT,
    ControllerWeights,
    get_layer_bias,
    get_layer_weight,
)
from fused_ntm_kernels.cpu.primitives.matrices import copy_matrix
from fused_ntm_kernels.cpu.primitives.packed_matmul import multiply_step_weights
from fused_ntm_kernels.cpu.primitives.sequence_groups import StridedRange, select_rows
from fused_ntm_kernels.cpu.primitives.views import View2D, View3D, is_present
from fused_ntm_kernels.cpu.rnn.step import (
    RecurrentLayer,
    SavedStep,
    run_recurrent_step,
    run_recurrent_step_backward,
)
from fused_ntm_kernels.cpu.runtime.jit import inline_function


class ControllerInput(NamedTuple):
    """An `InlineInputProjection`, or with a ``size`` of 0 the precomputed ``input_projection``."""

    values: View2D  # [R, I], or [R, G·U]
    weights: View3D
    size: int  # I


@inline_function
def _select_layer(
    config: NTMConfig, weights: ControllerWeights, state: GroupState, layer: int, addend: View2D
) -> RecurrentLayer:
    return RecurrentLayer(
        cell_type=config.cell_type,
        hidden_size=config.hidden_size,
        output_size=config.hidden_size,
        weights=get_layer_weight(config, weights, layer, HIDDEN),
        addend=addend,
        hidden=state.hidden[layer],
        cell_state=state.cell_state[layer],
    )


@inline_function
def _select_saved_step(gates: View2D, saved: SavedArgument, layer: int, rows: StridedRange) -> SavedStep:
    return SavedStep(
        gates=gates,
        cell_intermediate=select_rows(saved.cell_intermediate[layer], rows),
        previous_hidden=select_rows(saved.previous_hidden[layer], rows),
    )


@inline_function
def run_controller_step(
    config: NTMConfig,
    weights: ControllerWeights,
    state: GroupState,
    step: int,
    rows: StridedRange,
    input: ControllerInput,
    saved: SavedArgument,
    scratch: View3D,
) -> None:
    """From the input and ``state.reads`` to ``state.hidden``. ``scratch`` is [2, slots, G·U]."""
    hidden_size, gate_size, is_saving = config.hidden_size, config.gate_size, is_present(saved.gates)
    if is_saving:
        copy_matrix(select_rows(saved.previous_reads, rows), state.reads, rows.size, config.read_size)
    for layer in range(config.num_layers):
        gates = select_rows(saved.gates[layer], rows) if is_saving else scratch[0]
        bias = get_layer_bias(weights, layer, INPUT)
        if layer == 0:
            values = select_rows(input.values, rows)
            if input.size:
                shape = rows.size, input.size, gate_size
                multiply_step_weights(step, gates, bias, values, input.weights, shape)
            input_projection = gates if input.size else values
            shape = rows.size, config.read_size, gate_size
            multiply_step_weights(step, gates, input_projection, state.reads, weights.reads, shape)
        else:
            lower_hidden, weight = state.hidden[layer - 1], get_layer_weight(config, weights, layer, INPUT)
            shape = rows.size, hidden_size, gate_size
            multiply_step_weights(step, gates, bias, lower_hidden, weight, shape)
            if is_saving:
                saved_lower_hidden = select_rows(saved.lower_hidden[layer - 1], rows)
                copy_matrix(saved_lower_hidden, lower_hidden, rows.size, hidden_size)
        recurrent_layer = _select_layer(config, weights, state, layer, get_layer_bias(weights, layer, HIDDEN))
        saved_step = _select_saved_step(gates, saved, layer, rows)
        run_recurrent_step(recurrent_layer, step, rows.size, saved_step, scratch[1], recurrent_layer.hidden)


@inline_function
def run_controller_step_backward(
    config: NTMConfig,
    weights: ControllerWeights,
    grad_state: GroupState,
    step: int,
    rows: StridedRange,
    saved: SavedArgument,
    grads: GradientsArgument,
    zeros: View2D,
) -> None:
    """From the last layer's ``grad_state.hidden`` to ``grad_state.reads``. Writes the gate gradients."""
    for layer in range(config.num_layers - 1, -1, -1):
        grad_gates = select_rows(grads.input_gates[layer], rows)
        run_recurrent_step_backward(
            _select_layer(config, weights, grad_state, layer, zeros),
            step,
            rows.size,
            _select_saved_step(select_rows(saved.gates[layer], rows), saved, layer, rows),
            grad_state.hidden[layer],
            grad_gates,
            select_rows(grads.hidden_gates[layer], rows),
        )
        if layer == 0:
            shape = rows.size, config.gate_size, config.read_size
            multiply_step_weights(step, grad_state.reads, zeros, grad_gates, weights.reads, shape)
        else:
            grad_lower, weight = grad_state.hidden[layer - 1], get_layer_weight(config, weights, layer, INPUT)
            shape = rows.size, config.gate_size, config.hidden_size
            multiply_step_weights(step, grad_lower, grad_lower, grad_gates, weight, shape)
