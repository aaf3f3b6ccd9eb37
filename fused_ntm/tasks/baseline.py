"""The paper's baseline: stacked LSTMs with no external memory."""

import torch
from torch import Tensor, nn

from fused_ntm.nn import LSTM


class StackedLSTM(nn.Module):
    """The input feeds every layer, every layer feeds the output, and the initial state is learned."""

    def __init__(self, input_size: int, output_size: int, hidden_size: int, num_layers: int = 3) -> None:
        super().__init__()
        input_sizes = [input_size + (hidden_size if index else 0) for index in range(num_layers)]
        self.layers = nn.ModuleList([LSTM(size, hidden_size) for size in input_sizes])
        for layer in self.layers:  # the paper's gates have one bias each, not torch's two
            layer.get_parameter("bias_hh_l0").requires_grad_(False).zero_()
        self.initial_state = nn.Parameter(torch.zeros(num_layers, 2, 1, 1, hidden_size))
        self.output = nn.Linear(num_layers * hidden_size, output_size)

    def forward(self, input: Tensor) -> tuple[Tensor, None]:
        """Map ``input`` [T, B, input_size] to ``(logits [T, B, output_size], None)``, as `NTM` is called."""
        initial_states = self.initial_state.expand(-1, -1, -1, input.shape[1], -1).contiguous()
        outputs: list[Tensor] = []
        for layer, initial_state in zip(self.layers, initial_states):
            outputs.append(layer(torch.cat([input, *outputs[-1:]], 2), tuple(initial_state))[0])
        return self.output(torch.cat(outputs, 2)), None
