"""An NTM inside your own model: it reads sequences of different lengths, and names each one's first token."""

import torch
from torch import nn

import fused_ntm

TOKENS, LONGEST, BATCH = 8, 12, 16


class FirstToken(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 16)
        self.ntm = fused_ntm.NTM(16, TOKENS, hidden_size=32, memory_size=(16, 8), batch_first=True)

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        logits, _ = self.ntm(self.embedding(tokens), lengths=lengths)  # padding costs nothing
        return logits[torch.arange(len(tokens)), lengths - 1]


def make_batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(TOKENS, (size, LONGEST)), torch.randint(1, LONGEST + 1, (size,))


torch.manual_seed(0)
model = FirstToken()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(400):
    tokens, lengths = make_batch(BATCH)
    loss = nn.functional.cross_entropy(model(tokens, lengths), tokens[:, 0])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

tokens, lengths = make_batch(1000)
with torch.no_grad():
    accuracy = (model(tokens, lengths).argmax(1) == tokens[:, 0]).float().mean()
print(f"accuracy: {accuracy:.0%}")
