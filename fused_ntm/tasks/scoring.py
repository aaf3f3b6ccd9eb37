"""The loss, and a model's score on held-out sequences."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fused_ntm.tasks.task import Batch, Task
from fused_ntm.training import RandomStream, use_seed
from fused_ntm.training.validation import validate_integer

BITS_PER_NAT = 1 / math.log(2)
_MAX_STEPS_PER_BATCH = 2**14  # of all sequences together, which bounds the memory that scoring takes


class Score(NamedTuple):
    """Means per sequence, over the answer steps."""

    cost_bits: float  # cross-entropy, which the paper calls cost
    wrong_bits: float  # bit errors, with the outputs thresholded at 0.5
    excess_bits: float | None  # the cost above the optimal predictor's on the same sequences, if there is one
    sequences: int
    sizes: dict[str, int]

    @property
    def avoidable_bits(self) -> float:
        return self.cost_bits if self.excess_bits is None else self.excess_bits


def compute_cross_entropy(output: Tensor, batch: Batch) -> Tensor:
    """In nats, summed over the batch."""
    return binary_cross_entropy_with_logits(batch.select_answer_steps(output), batch.target, reduction="sum")


def evaluate(
    model: nn.Module,
    task: Task,
    *,
    sequences: int = 1000,
    seed: int = 0,
    stream: RandomStream = RandomStream.EVALUATION,
    **sizes: int,
) -> Score:
    """Score ``model``, which is called as `fused_ntm.NTM` is. ``sizes`` default to the largest trained on."""
    sequences, seed = validate_integer("sequences", sequences, 1), validate_integer("seed", seed, 0)
    sizes = task.resolve_sizes(sizes)
    weight = next(model.parameters())
    totals, optimal_nats = torch.zeros(2, dtype=torch.float64), []
    with use_seed(seed, stream), torch.no_grad():
        batch_size = max(1, _MAX_STEPS_PER_BATCH // len(task.sample_checked_batch(1, **sizes).input))
        for offset in range(0, sequences, batch_size):
            batch = task.sample(min(batch_size, sequences - offset), **sizes)
            if (optimal_logits := task.optimal_output(batch)) is not None:
                optimal_nats.append(
                    float(compute_cross_entropy(optimal_logits.to(batch.target.dtype), batch))
                )
            batch = batch.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
            output = model(batch.input.to(weight.dtype))[0].to(batch.target.dtype)
            logits = batch.select_answer_steps(output)
            error_count = ((logits > 0).ne(batch.target) | logits.isnan()).sum()
            totals += torch.stack([compute_cross_entropy(output, batch) * BITS_PER_NAT, error_count]).cpu()
    cost_bits, wrong_bits = (totals / sequences).tolist()
    excess_bits = cost_bits - sum(optimal_nats) * BITS_PER_NAT / sequences if optimal_nats else None
    return Score(cost_bits, wrong_bits, excess_bits, sequences, sizes)
