"""LSTM and GRU test cases, and their comparison with torch's layers in float64."""

import copy
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fused_ntm
from tests.support.comparison import assert_close, get_tolerance, list_tensors, run_forward_backward


def run_stepwise(layer, input, hx, reset):
    """The definition of `reset` for a torch layer: one call per step, zeroing the masked states."""
    axis, outputs = int(layer.batch_first), []
    for step_input, step_reset in zip(input.split(1, axis), reset.unbind(axis)):
        if hx is not None:
            tensors = [tensor.masked_fill(step_reset[:, None], 0) for tensor in list_tensors(hx)]
            hx = tensors[0] if len(tensors) == 1 else tuple(tensors)
        output, hx = layer(step_input, hx)
        outputs.append(output)
    return torch.cat(outputs, axis), hx


class StepwiseLayer(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input, hx=None, *, reset):
        return run_stepwise(self.layer, input, hx, reset)


class RNNCase(NamedTuple):
    """A layer and a call of it."""

    mode: str
    hidden_size: int
    options: str = ""  # any of: bidirectional, packed, sorted, reset, state, no-bias, batch-first
    dtype: torch.dtype = torch.float32
    proj_size: int = 0
    num_layers: int = 1
    length: int = 3
    batch_size: int = 2
    input_size: int = 3

    def __str__(self):
        sizes = f"{self.hidden_size}p{self.proj_size}" if self.proj_size else self.hidden_size
        fields = self.mode, sizes, f"T{self.length}B{self.batch_size}L{self.num_layers}", str(self.dtype)[6:]
        return "-".join(map(str, (*fields, *self.options.split())))

    def has_option(self, option):
        return option in self.options.split()

    def make_layer(self, device="cpu"):
        return getattr(fused_ntm, self.mode)(
            self.input_size,
            self.hidden_size,
            self.num_layers,
            bias=not self.has_option("no-bias"),
            batch_first=self.has_option("batch-first"),
            bidirectional=self.has_option("bidirectional"),
            dtype=self.dtype,
            device=device,
            **({"proj_size": self.proj_size} if self.proj_size else {}),
        )

    def make_arguments(self, device="cpu", dtype=None):
        """``(input, hx)`` and the keywords. The values are the same for every ``dtype``."""
        generator = torch.Generator().manual_seed(2)

        def make_tensor(*shape):
            return torch.randn(shape, generator=generator).to(self.dtype).to(device, dtype or self.dtype)

        shape = (
            (self.batch_size, self.length)
            if self.has_option("batch-first")
            else (self.length, self.batch_size)
        )
        input, hx, keywords = make_tensor(*shape, self.input_size), None, {}
        if self.has_option("packed"):
            lengths = torch.linspace(self.length, 1, self.batch_size).round().long()
            lengths = lengths if self.has_option("sorted") else lengths.roll(1)
            input = pack_padded_sequence(
                input, lengths, self.has_option("batch-first"), self.has_option("sorted")
            )
        if self.has_option("state"):
            state_shape = self.num_layers * (1 + self.has_option("bidirectional")), self.batch_size
            hx = make_tensor(*state_shape, self.proj_size or self.hidden_size)
            hx = (hx, make_tensor(*state_shape, self.hidden_size)) if self.mode == "LSTM" else hx
        if self.has_option("reset"):  # at the first, the last and other steps
            indices = torch.arange(shape[0])[:, None] + torch.arange(shape[1])
            keywords["reset"] = indices.to(device) % 3 == 0
        for tensor in list_tensors([input, hx]):
            tensor.requires_grad_()
        return (input, hx), keywords

    def assert_matches_reference(self, device="cpu", rtol=None):
        """Compare results and gradients with those of torch's layer in float64."""
        layer = self.make_layer(device)
        arguments, keywords = self.make_arguments(device)
        actual = run_forward_backward(layer, *arguments, **keywords)
        with torch.no_grad():
            inference = list_tensors(layer(*arguments, **keywords))
        assert all(tensor.dtype == self.dtype for tensor in actual + inference)

        torch_layer = fused_ntm.revert(copy.deepcopy(layer)).to("cpu", torch.float64)
        arguments, keywords = self.make_arguments("cpu", torch.float64)
        expected = run_forward_backward(
            StepwiseLayer(torch_layer) if keywords else torch_layer, *arguments, **keywords
        )
        assert_close(
            actual + inference, expected + expected[: len(inference)], rtol or get_tolerance(self.dtype)
        )
