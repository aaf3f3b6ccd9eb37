"""The dynamic n-grams task: section 4.4 of the paper."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fused_ntm.tasks import presets
from fused_ntm.tasks.task import Batch, Size, Task

CONTEXT_BITS = 5
CONTEXT_COUNT = 2**CONTEXT_BITS


class NGrams(Task):
    """``length`` bits from a new table of 6-gram probabilities; each step's answer is the next bit."""

    name = "ngrams"
    input_size = 1
    output_size = 1
    sizes: ClassVar[Mapping[str, Size]] = {"length": Size(200, 200, minimum=2)}
    solved_bits = 0.5
    recipes = presets.NGRAMS

    def sample(self, batch_size: int, length: int) -> Batch:
        tables = torch.rand(batch_size, CONTEXT_COUNT).mul_(math.pi / 2).sin_().square_()  # Beta(½, ½)
        return self.encode_batch(tables.tolist(), torch.rand(batch_size, length).tolist())

    def encode_batch(self, tables: list[list[float]], uniform_samples: list[list[float]]) -> Batch:
        """A bit is 1 if its uniform sample is below the entry of ``tables`` for the five preceding bits."""
        bits = bytearray()
        # A Python loop, since one tensor op per step would be far slower.
        for table, samples in zip(tables, uniform_samples):
            context = 0
            for step, sample in enumerate(samples):
                bit = sample < (table[context] if step >= CONTEXT_BITS else 0.5)
                context = (2 * context + bit) % CONTEXT_COUNT
                bits.append(bit)
        sequences = torch.from_numpy(
            np.array(bits, np.float32).reshape(len(tables), -1, 1).swapaxes(0, 1).copy()
        )
        return Batch(sequences[:-1], sequences[1:])

    def optimal_output(self, batch: Batch) -> Tensor:
        """The odds of a 1 are (N₁ + ½) : (N₀ + ½), counting what has followed the current context so far."""
        odds = []
        for sequence in batch.input[..., 0].T.int().tolist():
            counts, context = [[0.5, 0.5] for _ in range(CONTEXT_COUNT)], 0
            for step, bit in enumerate(sequence):
                counts[context][bit] += step >= CONTEXT_BITS
                context = (2 * context + bit) % CONTEXT_COUNT
                odds.append(counts[context][1] / counts[context][0])
        return torch.tensor(odds).log().view(-1, len(batch.input), 1).transpose(0, 1)
