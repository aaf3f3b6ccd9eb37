"""Your own memory model on the fused ops: it stores vectors row by row, and recalls them from noisy cues."""

import torch

from fused_ntm.functional import address, content_weights, read, write

BATCH, ROWS, WIDTH, ITEMS = 4, 32, 64, 20

torch.manual_seed(0)
items = torch.randn(ITEMS, BATCH, WIDTH)
memory = torch.zeros(BATCH, ROWS, WIDTH)
focus = torch.eye(ROWS)[0].expand(BATCH, ROWS)  # with one head, the head axis can be left out
next_row = torch.tensor([0.0, 0.0, 1.0]).expand(BATCH, 3)

for item in items:
    memory = write(memory, focus, erase=None, add=item)
    focus = address(memory, key=item, beta=0.0, gate=0.0, shift=next_row, gamma=1.0, previous=focus)

# Each cue is a head, so all are looked up in one launch.
expected = items[:16].transpose(0, 1)
cues = expected + 0.5 * torch.randn_like(expected)
recalled = read(memory, content_weights(memory, cues, beta=50.0))

for name, vectors in ("cues", cues), ("recalled", recalled):
    print(f"error of the {name}: {(vectors - expected).square().mean().sqrt():.3f}")
