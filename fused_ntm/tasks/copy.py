"""The copy task: section 4.1 of the paper."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from fused_ntm.tasks import presets
from fused_ntm.tasks.task import Batch, Size, Task

VECTOR_BITS = 8
START_CHANNEL, END_CHANNEL = VECTOR_BITS, VECTOR_BITS + 1


class Copy(Task):
    """A start flag, ``length`` random vectors and an end flag; the answer is the same vectors."""

    name = "copy"
    input_size = VECTOR_BITS + 2
    output_size = VECTOR_BITS
    sizes: ClassVar[Mapping[str, Size]] = {"length": Size(1, 20, shown=(10, 50, 120))}
    recipes = presets.COPY

    def sample(self, batch_size: int, length: int) -> Batch:
        vectors = torch.randint(2, (length, batch_size, VECTOR_BITS), dtype=torch.float32)
        input = vectors.new_zeros(2 * length + 2, batch_size, self.input_size)
        input[0, :, START_CHANNEL] = 1
        input[1 : length + 1, :, :VECTOR_BITS] = vectors
        input[length + 1, :, END_CHANNEL] = 1
        return Batch(input, vectors)
