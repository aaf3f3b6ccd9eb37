"""Worked examples of repeat copy, recall, n-grams and sort. Copy's is in test_copy.py."""

import math

import pytest
import torch
from torch import nn

from fused_ntm import tasks

FIRST, SECOND, ZEROS = [1, 0, 0, 1, 1, 1, 0, 0], [0, 1, 1, 0, 0, 0, 0, 1], [0] * 8


def test_repeat_copy_encoding(monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, dtype: torch.tensor([[FIRST], [SECOND]], dtype=dtype))
    input, target = tasks.RepeatCopy().sample(1, length=2, repeats=3)
    expected = [[*FIRST, 0, 0], [*SECOND, 0, 0], [*ZEROS, 1, -0.87047], *[[0] * 10] * 7]
    torch.testing.assert_close(input[:, 0], torch.tensor(expected))
    assert target[:, 0].tolist() == [[*FIRST, 0], [*SECOND, 0]] * 3 + [[*ZEROS, 1]]


def test_recall_encoding():
    codes = [0b000100_000010_000001, 0b111111_000000_100000, 0b000011_110000_001100]
    input, target = tasks.Recall().encode_batch([codes], [1])
    one = ["100000 00", "010000 00", "001000 00"]
    two = ["000001 00", "000000 00", "111111 00"]
    three = ["001100 00", "000011 00", "110000 00"]
    item, query, zeros = "000000 10", "000000 01", "000000 00"
    steps = [item, *one, item, *two, item, *three, query, *two, query, zeros, zeros, zeros]
    assert input[:, 0].tolist() == [[int(bit) for bit in step if bit != " "] for step in steps]
    assert target[:, 0].tolist() == [[int(bit) for bit in step[:6]] for step in three]


def test_recall_samples_distinct_items_and_never_queries_last():
    items = 2000  # with replacement, about 8 pairs would be equal
    item_steps = tasks.Recall().sample(1, items).input[: 4 * items].reshape(items, -1)
    assert len(item_steps.unique(dim=0)) == items
    input, target = tasks.Recall().sample(100, 4)
    blocks = input.unflatten(0, (6, 4))[:, 1:, :, :6]
    query_indices = (blocks[:4] == blocks[4]).all(3).all(1).int().argmax(0)
    assert set(query_indices.tolist()) == {0, 1, 2}
    assert target.equal(blocks[query_indices + 1, :, torch.arange(100)].transpose(0, 1))


def test_ngrams_encoding():
    table = [0.5] * 32
    table[0b10110], table[0b01101], table[0b11010] = 0.9, 0.1, 0.65
    input, target = tasks.NGrams().encode_batch([table], [[0.4, 0.6, 0.1, 0.2, 0.7, 0.8, 0.2, 0.6]])
    bits = [1, 0, 1, 1, 0, 1, 0, 1]
    assert (input.flatten().tolist(), target.flatten().tolist()) == (bits[:-1], bits[1:])


def test_ngrams_optimal_output_counts_only_full_contexts():
    bits = torch.tensor([0.0] * 7 + [1] + [0] * 6).view(-1, 1, 1)
    actual = tasks.NGrams().optimal_output(tasks.Batch(bits[:-1], bits[1:])).sigmoid().flatten()
    # 00000 is followed by 0, 0 and 1; then come five new contexts, and 00000 again.
    torch.testing.assert_close(actual, torch.tensor([0.5] * 5 + [1 / 4, 1 / 6] + [0.5] * 5 + [3 / 8]))


class UniformPredictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(()))

    def forward(self, input):
        return input * self.scale, None


def test_ngrams_excess_is_relative_to_known_optimal_cost():
    sequences = 5000
    score = tasks.evaluate(UniformPredictor(), tasks.NGrams(), sequences=sequences)
    assert score.cost_bits == pytest.approx(199, rel=1e-5)
    assert score.cost_bits - score.excess_bits == pytest.approx(131.9, abs=3 * 36 / math.sqrt(sequences))


def test_sort_encoding():
    ranks = [7, 19, 0, 12, 3, 15, 9, 1, 18, 5, 11, 16, 2, 14, 8, 4, 17, 10, 6, 13]
    vectors = [[number >> bit & 1 for bit in range(8)] for number in range(100, 120)]
    priorities = [rank / 16 - 0.5 for rank in ranks]
    input, target = tasks.Sort().encode_batch(
        torch.tensor(vectors).float().unsqueeze(1), torch.tensor(priorities).view(20, 1, 1)
    )
    item_steps = [[*vector, priority, 0] for vector, priority in zip(vectors, priorities)]
    assert input[:, 0].tolist() == [*item_steps, [*ZEROS, 0, 1], *[[0] * 10] * 16]
    highest_first = [1, 8, 16, 11, 5, 13, 19, 3, 10, 17, 6, 14, 0, 18, 9, 15]
    assert target[:, 0].tolist() == [vectors[index] for index in highest_first]


def test_sort_orders_each_sequence_by_its_priorities():
    input, target = tasks.Sort().sample(200, 20)
    assert -1 <= input[:20, :, 8].min() < -0.99
    assert 0.99 < input[:20, :, 8].max() <= 1
    for steps, answer in zip(input[:20].transpose(0, 1).tolist(), target.transpose(0, 1).tolist()):
        assert answer == [step[:8] for step in sorted(steps, key=lambda step: -step[8])[:16]]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("repeat-copy", {n + n * repeats + 2 for n in range(1, 11) for repeats in range(1, 11)}),
        ("recall", {4 * items + 8 for items in range(2, 7)}),
        ("ngrams", {199}),
        ("sort", {37}),
    ],
)
def test_training_batches_cover_published_sizes(name, steps):
    assert {len(tasks.TASKS[name].sample_training_batch(1).input) for _ in range(20 * len(steps))} == steps


@pytest.mark.parametrize("task", tasks.TASKS.values(), ids=tasks.TASKS)
def test_sample_at_minimum_sizes_depends_only_on_seed(task):
    batches = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        batches.append(
            task.sample_checked_batch(40, **{name: size.minimum for name, size in task.sizes.items()})
        )
    assert [batch.input.equal(batches[0].input) for batch in batches] == [True, True, False]


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("recall", {"items": 1}, "items must be at least 2"),
        ("ngrams", {"length": 1}, "length must be at least 2"),
        ("repeat-copy", {"length": 1000, "repeats": 1000}, "length times repeats must be at most 100,000"),
    ],
)
def test_evaluate_rejects_out_of_range_sizes(name, sizes, message):
    with pytest.raises(ValueError, match=message):
        tasks.evaluate(UniformPredictor(), tasks.TASKS[name], **sizes)
