"""The associative recall task: section 4.3 of the paper."""

import random
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch

from fused_ntm.tasks import presets
from fused_ntm.tasks.task import Batch, Size, Task

VECTOR_BITS = 6
VECTORS_PER_ITEM = 3
ITEM_CHANNEL, QUERY_CHANNEL = VECTOR_BITS, VECTOR_BITS + 1
_BIT_POSITIONS = np.arange(VECTORS_PER_ITEM * VECTOR_BITS).reshape(VECTORS_PER_ITEM, 1, VECTOR_BITS)


class Recall(Task):
    """``items`` distinct items, then one of them as a query; the answer is the item that followed it."""

    name = "recall"
    input_size = VECTOR_BITS + 2
    output_size = VECTOR_BITS
    sizes: ClassVar[Mapping[str, Size]] = {"items": Size(2, 6, shown=(12, 20), minimum=2)}
    solved_bits = 0.1
    recipes = presets.RECALL

    def sample(self, batch_size: int, items: int) -> Batch:
        rng = random.Random(int(torch.randint(2**62, ())))  # torch cannot cheaply sample without replacement
        codes = [rng.sample(range(2**_BIT_POSITIONS.size), items) for _ in range(batch_size)]
        return self.encode_batch(codes, [rng.randrange(items - 1) for _ in range(batch_size)])

    def encode_batch(self, codes: list[list[int]], queries: list[int]) -> Batch:
        """``codes`` [B][items] are the items as little-endian integers; ``queries`` [B] index them."""
        sequences = np.array(
            [[*item_codes, *item_codes[query : query + 2]] for item_codes, query in zip(codes, queries)]
        )
        # [items + 2, VECTORS_PER_ITEM, B, VECTOR_BITS]: the items, the query and the answer
        bits = sequences.T[:, None, :, None] >> _BIT_POSITIONS & 1
        blocks = np.zeros((len(bits), 1 + VECTORS_PER_ITEM, len(codes), self.input_size), np.float32)
        blocks[:-1, 1:, :, :VECTOR_BITS] = bits[:-1]
        blocks[:-2, 0, :, ITEM_CHANNEL] = 1
        blocks[-2:, 0, :, QUERY_CHANNEL] = 1
        return Batch(torch.from_numpy(blocks).flatten(0, 1), torch.from_numpy(bits[-1].astype(np.float32)))
