"""Convert a model that uses `torch.nn.LSTM`: the same weights, the same checkpoints and the same results."""

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import fused_ntm


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(32, 64, bidirectional=True)
        self.tags = nn.Linear(128, 10)

    def forward(self, sentences: PackedSequence) -> torch.Tensor:
        return self.tags(self.lstm(sentences)[0].data)


model = Tagger()
sentences = pack_sequence([torch.randn(length, 32) for length in (30, 24, 17, 5)])
before = model(sentences)

fused_ntm.convert(model)  # in place; `fused_ntm.revert(model)` undoes it
print(fused_ntm.explain(model.lstm, sentences))
print("same results:", torch.allclose(model(sentences), before, atol=1e-5))
print("checkpoint:", Tagger().load_state_dict(model.state_dict()))
