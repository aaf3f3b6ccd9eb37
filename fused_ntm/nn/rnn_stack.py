"""The fused forward pass of a stack of LSTM or GRU layers, shared by the modules and `patch_torch`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fused_ntm._torch import reshape_result
from fused_ntm.nn.packed_input import PackedInput
from fused_ntm.nn.rnn_dispatch import RNNOptions, get_autocast_dtype
from fused_ntm.ops.rnn import RNN_LAYER, RNNInputs
from fused_ntm.reference.dtypes import cast_tensor, get_compute_dtype
from fused_ntm.reference.validation import check_float, check_tensor, unpack_lstm_state
from fused_ntm_kernels.interface import CELLS, CellSpec


def get_cell(layer: Any) -> CellSpec:
    """For an `RNNOptions`, or one of torch's layers or cells."""
    if isinstance(layer, nn.RNNCellBase):
        return CELLS["lstm" if isinstance(layer, nn.LSTMCell) else "gru"]
    return CELLS[layer.mode.lower()]


def get_layer_shape(layer: Any) -> tuple[int, ...]:
    """The fields of the op's `RNNShape`. A cell is a layer with one direction and no projection."""
    cell_type, has_bias = get_cell(layer).cell_type, 1 if layer.bias else 0
    if isinstance(layer, nn.RNNCellBase):
        return cell_type, layer.hidden_size, 0, 1, has_bias
    return cell_type, layer.hidden_size, layer.proj_size, 1 + layer.bidirectional, has_bias


def get_stepwise_dtype(state: Tensor, autocast_dtype: torch.dtype) -> torch.dtype:
    """The dtype of torch's state after a step under autocast, which on the CPU casts only the matmuls."""
    return torch.promote_types(state.dtype, autocast_dtype) if state.is_cpu else autocast_dtype


def pack_input(layer: nn.RNNBase | RNNOptions, input: Any, reset: Tensor | None) -> PackedInput:
    if reset is not None and layer.bidirectional:
        raise ValueError("reset must be None for a bidirectional layer")
    if reset is not None and isinstance(input, PackedSequence):
        raise ValueError("reset must be None when input is a PackedSequence")
    return PackedInput(input, None, reset, layer.batch_first)


def _prepare_initial_state(
    layer: nn.RNNBase | RNNOptions, packed: PackedInput, state: Sequence[Any], is_autocast: bool
) -> list[Tensor]:
    """Validate the user's state. Returns it as [L·D, B, ...] in the compute dtype and packed order."""
    data, initial_state = packed.data, []
    leading_shape = (
        layer.num_layers * (1 + layer.bidirectional),
        *(() if packed.is_unbatched else (packed.batch_size,)),
    )
    for name, tensor, size in zip(
        ("h_0", "c_0"), state, (layer.proj_size or layer.hidden_size, layer.hidden_size)
    ):
        if is_autocast:
            check_float(name, tensor)
        check_tensor(
            name, tensor, (*leading_shape, size), tensor.dtype if is_autocast else data.dtype, data.device
        )
        if packed.is_unbatched:
            tensor = tensor.unsqueeze(1)
        elif packed.sorted_indices is not None:
            tensor = tensor.index_select(1, packed.sorted_indices)
        initial_state.append(cast_tensor(tensor, get_compute_dtype(data.dtype)))
    return initial_state


def _stack_final_state(packed: PackedInput, layer_states: list[Tensor], dtype: torch.dtype) -> Tensor:
    state = cast_tensor(layer_states[0] if len(layer_states) == 1 else torch.cat(layer_states), dtype)
    if packed.is_unbatched:
        return reshape_result(state, (state.shape[0], state.shape[2]))
    return state if packed.unsorted_indices is None else state.index_select(1, packed.unsorted_indices)


def run_fused_rnn(
    layer: nn.RNNBase | RNNOptions, weights: Sequence[Any], input: Any, hx: Any, reset: Tensor | None
) -> Any:
    """Takes and returns what torch's ``forward`` does. ``weights`` are in the order of ``all_weights``."""
    packed, has_cell_state = pack_input(layer, input, reset), get_cell(layer).has_cell_state
    data, num_layers = packed.data, layer.num_layers
    state = () if hx is None else unpack_lstm_state(hx) if has_cell_state else (hx,)
    autocast_dtype = get_autocast_dtype(data)
    initial_state = _prepare_initial_state(layer, packed, state, autocast_dtype is not None) if state else []
    dtype = output_dtype = cell_dtype = autocast_dtype or data.dtype
    if autocast_dtype is not None:
        weights = [cast_tensor(weight, autocast_dtype) for weight in weights]
        is_ragged = (
            packed.sequence is not None
            and data.is_cpu
            and data.shape[0] != packed.max_length * packed.batch_size
        )
        if not has_cell_state or layer.proj_size or is_ragged:  # torch runs these step by step
            cell_dtype = get_stepwise_dtype(state[-1] if state else data, autocast_dtype)
            output_dtype = autocast_dtype if layer.proj_size else cell_dtype

    shape, num_directions = get_layer_shape(layer), 1 + layer.bidirectional
    layer_states = [
        (tensor,) if num_layers == 1 else tensor.split(num_directions) for tensor in initial_state
    ]
    weights_per_layer, hidden_states, cell_states = len(weights) // num_layers, [], []
    for index in range(num_layers):
        if index and layer.training and layer.dropout:
            data = torch.dropout(data, layer.dropout, True)
        h, c = layer_states[0][index] if state else None, layer_states[1][index] if len(state) == 2 else None
        layer_weights = weights[index * weights_per_layer : (index + 1) * weights_per_layer]
        inputs = RNNInputs(cast_tensor(data, dtype), packed.batch_sizes, packed.reset, h, c, layer_weights)
        data, h, c = RNN_LAYER(inputs, shape, packed.batch_size)
        hidden_states.append(h)
        cell_states.append(c)

    output = packed.unpack_like_input(cast_tensor(data, output_dtype))
    hidden = _stack_final_state(packed, hidden_states, output_dtype)
    return output, (hidden, _stack_final_state(packed, cell_states, cell_dtype)) if has_cell_state else hidden
