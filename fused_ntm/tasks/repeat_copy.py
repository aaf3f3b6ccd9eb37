"""The repeat copy task: section 4.2 of the paper."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from fused_ntm.tasks import presets
from fused_ntm.tasks.task import Batch, Size, Task

VECTOR_BITS = 8
FLAG_CHANNEL, COUNT_CHANNEL = VECTOR_BITS, VECTOR_BITS + 1  # of the input
END_CHANNEL = VECTOR_BITS  # of the output
COUNT_MEAN, COUNT_STD = 5.5, 2.872  # of the training distribution of `repeats`


class RepeatCopy(Task):
    """``length`` random vectors, then a flag with a count; the answer repeats them, then marks its end."""

    name = "repeat-copy"
    input_size = VECTOR_BITS + 2
    output_size = VECTOR_BITS + 1
    sizes: ClassVar[Mapping[str, Size]] = {
        "length": Size(1, 10, shown=(20,)),
        "repeats": Size(1, 10, shown=(20,)),
    }
    solved_bits = 1.0
    recipes = presets.REPEAT_COPY

    def sample(self, batch_size: int, length: int, repeats: int) -> Batch:
        vectors = torch.randint(2, (length, batch_size, VECTOR_BITS), dtype=torch.float32)
        input = vectors.new_zeros(length + length * repeats + 2, batch_size, self.input_size)
        input[:length, :, :VECTOR_BITS] = vectors
        input[length, :, FLAG_CHANNEL] = 1
        input[length, :, COUNT_CHANNEL] = (repeats - COUNT_MEAN) / COUNT_STD
        target = vectors.new_zeros(length * repeats + 1, batch_size, self.output_size)
        target[:-1, :, :VECTOR_BITS] = vectors.repeat(repeats, 1, 1)
        target[-1, :, END_CHANNEL] = 1
        return Batch(input, target)
