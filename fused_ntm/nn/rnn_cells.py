"""Drop-in `LSTMCell` and `GRUCell` layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fused_ntm import functional
from fused_ntm.backends import Explanation
from fused_ntm.nn.explain import explain
from fused_ntm.nn.rnn import call_with_torch_errors, record_leaf_call
from fused_ntm.nn.rnn_dispatch import can_use_torch_kernel, get_autocast_matmul_dtype
from fused_ntm.nn.rnn_stack import get_cell, get_stepwise_dtype
from fused_ntm.nn.torchscript import copy_method
from fused_ntm.reference.dtypes import cast_tensor
from fused_ntm.reference.validation import check_float, unpack_lstm_state


class LSTMCell(nn.LSTMCell):
    """`torch.nn.LSTMCell`, with the same arguments and errors. Fused when compiled or on a forced backend."""

    _forward_scripted = copy_method(nn.LSTMCell.forward, "_forward_scripted")

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if torch.jit.is_scripting():
            return self._forward_scripted(input, hx)
        return _forward(nn.LSTMCell, self, input, hx)

    def explain(self, input: Tensor, hx: Any = None) -> Explanation:
        """See `fused_ntm.explain`."""
        return _explain_call("LSTMCell", functional.lstm_cell, input)


class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell`, with the same arguments and errors. Fused when compiled or on a forced backend."""

    _forward_scripted = copy_method(nn.GRUCell.forward, "_forward_scripted")

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._forward_scripted(input, hx)
        return _forward(nn.GRUCell, self, input, hx)

    def explain(self, input: Tensor, hx: Any = None) -> Explanation:
        """See `fused_ntm.explain`."""
        return _explain_call("GRUCell", functional.gru_cell, input)


def _forward(torch_class: Any, layer: nn.RNNCellBase, input: Any, hx: Any) -> Any:
    if isinstance(input, Proxy):
        return record_leaf_call(layer, input, hx)
    if can_use_torch_kernel():
        return torch_class.forward(layer, input, hx)
    return call_with_torch_errors(torch_class, _run_fused, layer, input, hx)


def _run_fused(layer: nn.RNNCellBase, input: Tensor, hx: Any) -> Any:
    check_float("input", input)
    if input.dim() not in (1, 2):
        raise ValueError(f"input must have shape [B, input_size] or [input_size], got {list(input.shape)}")
    has_cell_state, is_unbatched = get_cell(layer).has_cell_state, input.dim() == 1
    if hx is None:
        state = [input.new_zeros((*input.shape[:-1], layer.hidden_size))] * (1 + has_cell_state)
    else:
        state = list(unpack_lstm_state(hx)) if has_cell_state else [hx]
        for name, tensor in zip(("h", "c"), state):
            check_float(name, tensor)
    if is_unbatched:
        input, *state = [tensor.unsqueeze(0) for tensor in (input, *state)]
    weights = layer.weight_ih, layer.weight_hh, layer.bias_ih, layer.bias_hh
    if has_cell_state:
        next_state = list(functional.lstm_cell(input, (state[0], state[1]), *weights))
    else:
        next_state = [functional.gru_cell(input, state[0], *weights)]
    autocast_dtype = get_autocast_matmul_dtype(input)
    if autocast_dtype is not None:
        next_state = [
            cast_tensor(tensor, get_stepwise_dtype(state[-1], autocast_dtype)) for tensor in next_state
        ]
    if is_unbatched:
        next_state = [tensor.squeeze(0).clone() for tensor in next_state]
    return tuple(next_state) if has_cell_state else next_state[0]


def _explain_call(name: str, function: Any, input: Tensor) -> Explanation:
    if can_use_torch_kernel():
        return Explanation("torch", f"torch.nn.{name}'s own kernel", "a single step is no faster fused")
    return explain(function, input)
