"""What `torch.jit.script` compiles in place of the drop-in layers' fused paths.

TorchScript cannot call a base class's ``forward``. This code calls the same ATen ops as torch's, so a
scripted model loads without this library, and `patch_torch` speeds it up.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def copy_method(method: Callable[..., Any], name: str) -> Any:
    """``method`` under another ``name``. TorchScript identifies a method by its ``__name__``."""
    return FunctionType(method.__code__, method.__globals__, name, method.__defaults__)


class ScriptedRNNMixin:
    """For subclasses of `torch.nn.RNNBase`. A state is ``[h, c]``, ``[h]``, or empty for zeros."""

    def _get_scripted_state(
        self: Any, data: Tensor, batch_sizes: Tensor | None, state: list[Tensor], reset: Tensor | None
    ) -> list[Tensor]:
        if reset is not None:
            raise ValueError("reset must be None in TorchScript; use torch.compile or torch.export")
        self.check_input(data, batch_sizes)
        layer_count, batch_size, output_size = self.get_expected_hidden_size(data, batch_sizes)
        sizes = [output_size, self.hidden_size] if self.mode == "LSTM" else [output_size]
        if len(state) == 0:
            return [data.new_zeros([layer_count, batch_size, size]) for size in sizes]
        for tensor, size in zip(state, sizes):
            self.check_hidden_size(tensor, (layer_count, batch_size, size))
        return state

    def _run_scripted_padded(
        self: Any, input: Tensor, state: list[Tensor], reset: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        is_unbatched, batch_axis = input.dim() == 2, 0 if self.batch_first else 1
        if is_unbatched:
            input, state = input.unsqueeze(batch_axis), [tensor.unsqueeze(1) for tensor in state]
        state = self._get_scripted_state(input, None, state, reset)
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if self.mode == "LSTM":
            output, h, c = torch.lstm(input, state, self._flat_weights, *options, self.batch_first)
            state = [h, c]
        else:
            output, h = torch.gru(input, state[0], self._flat_weights, *options, self.batch_first)
            state = [h]
        if is_unbatched:
            return output.squeeze(batch_axis), [tensor.squeeze(1) for tensor in state]
        return output, state

    def _run_scripted_packed(
        self: Any,
        input: PackedSequence,
        state: list[Tensor],
        reset: Tensor | None,
    ) -> tuple[PackedSequence, list[Tensor]]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        state = self._get_scripted_state(data, batch_sizes, state, reset)
        if sorted_indices is not None:
            state = [tensor.index_select(1, sorted_indices) for tensor in state]
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if self.mode == "LSTM":
            data, h, c = torch.lstm(data, batch_sizes, state, self._flat_weights, *options)
            state = [h, c]
        else:
            data, h = torch.gru(data, batch_sizes, state[0], self._flat_weights, *options)
            state = [h]
        if unsorted_indices is not None:
            state = [tensor.index_select(1, unsorted_indices) for tensor in state]
        return PackedSequence(data, batch_sizes, sorted_indices, unsorted_indices), state
