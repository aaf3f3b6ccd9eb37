"""The priority sort task: section 4.5 of the paper."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fused_ntm.tasks import presets
from fused_ntm.tasks.task import Batch, Size, Task

VECTOR_BITS = 8
PRIORITY_CHANNEL, END_CHANNEL = VECTOR_BITS, VECTOR_BITS + 1
ANSWER_LENGTH = 16


class Sort(Task):
    """``items`` random vectors with priorities; the answer is the 16 of highest priority, highest first."""

    name = "sort"
    input_size = VECTOR_BITS + 2
    output_size = VECTOR_BITS
    sizes: ClassVar[Mapping[str, Size]] = {"items": Size(20, 20)}
    solved_bits = 12.0
    recipes = presets.SORT

    def sample(self, batch_size: int, items: int) -> Batch:
        vectors = torch.randint(2, (items, batch_size, VECTOR_BITS), dtype=torch.float32)
        return self.encode_batch(vectors, torch.empty(items, batch_size, 1).uniform_(-1, 1))

    def encode_batch(self, vectors: Tensor, priorities: Tensor) -> Batch:
        """``vectors`` is [items, B, 8] and ``priorities`` [items, B, 1]. The answer has at most 16 steps."""
        items, batch_size, _ = vectors.shape
        order = priorities.argsort(dim=0, descending=True, stable=True)[:ANSWER_LENGTH]
        input = vectors.new_zeros(items + 1 + len(order), batch_size, self.input_size)
        input[:items, :, :END_CHANNEL] = torch.cat([vectors, priorities], 2)
        input[items, :, END_CHANNEL] = 1
        return Batch(input, vectors.take_along_dim(order, 0))
