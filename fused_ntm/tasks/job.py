"""The `Job` of a task: its batches, loss, stopping rule and restarts."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from fused_ntm.tasks.recipe import Recipe
from fused_ntm.tasks.scoring import BITS_PER_NAT, compute_cross_entropy, evaluate
from fused_ntm.tasks.task import Batch, Task
from fused_ntm.training import Curves, DistributedContext, Job, RandomStream, Record, Review, use_seed

_LOGGER = logging.getLogger(__name__)
_VALIDATION_SEQUENCES = (8, 64, 1000)  # most checks already fail at the first, cheap count
_SELECTION_BATCH_COUNT = 8  # the sizes are sampled per batch


@dataclass(frozen=True)
class Settings:
    """Everything that determines a run's results."""

    task: str
    model: str
    preset: str
    seed: int
    input_size: int
    output_size: int
    solved_bits: float
    recipe: Recipe

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Settings":
        return cls(**{**stored, "recipe": Recipe.from_json(stored["recipe"])})

    def build_model(self, step: int = 0) -> nn.Module:
        """The initial weights depend on `seed` and ``step``, which is that of a restart or 0."""
        with use_seed(self.seed, RandomStream.INITIALIZATION) as seed_step:
            seed_step(step)
            return self.recipe.build_model(self.model, self.input_size, self.output_size)


def select_best_weights(
    checkpoint: Mapping[str, Any], history: Sequence[Record]
) -> tuple[dict[str, Tensor], int]:
    """Return the best weights so far and their step. After a partial interval they may be "model"."""
    step = checkpoint["position"]["step"]
    if checkpoint["best"] is None or ("best" in history[-1] and "restart" not in history[-1]):
        return checkpoint["model"], step
    return checkpoint["best"], checkpoint["best_step"]


class TaskJob(Job):
    def __init__(self, task: Task, settings: Settings, budget: int) -> None:
        self.task, self.settings, self.batch_size = task, settings, settings.recipe.batch_size
        self.steps = -(-budget // self.batch_size)
        self.review_interval = max(50, 200 // self.batch_size)  # a review takes about 10 sequences' time
        label = f"{settings.model}, {settings.preset}, seed {settings.seed}"
        self.curves = Curves("sequences", ("cost_bits",), "cost (bits per sequence)", label)

    def batch(self, step: int) -> Batch:
        return self.task.sample_training_batch(self.batch_size)

    def get_graph_inputs(self, batch: Batch) -> tuple[Tensor, ...] | None:
        # A subclass's loss or model may do anything on the host.
        is_built_in = (
            type(self).loss is TaskJob.loss and type(self.settings.recipe).build_model is Recipe.build_model
        )
        return (batch.input, batch.target) if is_built_in else None

    def loss(self, model: nn.Module, batch: Sequence[Tensor], team: DistributedContext) -> Tensor:
        local_batch = Batch(team.share(batch[0], 1), team.share(batch[1], 1))
        local_batch = local_batch.to(team.device, torch.get_default_dtype())  # the model's dtype
        return compute_cross_entropy(model(local_batch.input)[0], local_batch) / local_batch.input.shape[1]

    def review(self, model: nn.Module, step: int, loss: float, history: Sequence[Record]) -> Review:
        fields = {"sequences": step * self.batch_size, "cost_bits": loss * BITS_PER_NAT}
        # New sequences at each review, so that one hard sequence cannot fail every check.
        scores = (
            evaluate(model, self.task, sequences=count, seed=step + count, stream=RandomStream.VALIDATION)
            for count in _VALIDATION_SEQUENCES
        )
        # A budget may end inside an interval, where a run with a larger one would neither stop nor restart.
        is_full_interval = step % self.review_interval == 0
        solved = is_full_interval and all(
            score.avoidable_bits < self.settings.solved_bits for score in scores
        )
        fields["validation_bits"] = bits = self._compute_validation_bits(model)
        is_best = solved or (math.isfinite(bits) and bits <= self._get_lowest_validation_bits(history))
        if is_best:
            fields["best"] = True
        if is_full_interval and not solved and self._needs_restart({"step": step, **fields}, history):
            _LOGGER.info(
                "The cost has plateaued at %.1f bits: keeping the best model and reinitializing the weights",
                fields["cost_bits"],
            )
            weights = self.settings.build_model(step).state_dict()
            return Review(fields | {"restart": True}, best=is_best, restart=weights)
        return Review(fields, best=is_best and is_full_interval, done=solved)

    def recover_history(self, checkpoint: Mapping[str, Any], history: list[Record]) -> list[Record]:
        origin = checkpoint["position"].get("origin", 0)
        if not origin or any(record["step"] == origin for record in history):
            return history
        restart = {"step": origin, "skipped": 0, "seconds": 0, "sequences": origin * self.batch_size}
        return sorted([*history, restart | {"restart": True}], key=lambda record: record["step"])

    @cached_property
    def _selection_batches(self) -> list[Batch]:
        """Fixed, so that all validation scores are comparable. About an eighth of an interval's sequences."""
        batch_size = max(4, self.review_interval * self.batch_size // (8 * _SELECTION_BATCH_COUNT))
        with use_seed(self.settings.seed, RandomStream.MODEL_SELECTION):
            return [self.task.sample_training_batch(batch_size) for _ in range(_SELECTION_BATCH_COUNT)]

    @torch.no_grad()
    def _compute_validation_bits(self, model: nn.Module) -> float:
        weight = next(model.parameters())
        batches = [batch.to(weight.device, weight.dtype) for batch in self._selection_batches]
        losses = [
            compute_cross_entropy(model(batch.input)[0], batch) / batch.input.shape[1] for batch in batches
        ]
        return float(torch.stack(losses).mean()) * BITS_PER_NAT

    def _get_lowest_validation_bits(self, history: Sequence[Record]) -> float:
        """Over full intervals only, so that earlier budgets do not change which model is kept."""
        full_intervals = (record for record in history if record["step"] % self.review_interval == 0)
        return min((record.get("validation_bits", math.inf) for record in full_intervals), default=math.inf)

    def _needs_restart(self, latest_record: Record, history: Sequence[Record]) -> bool:
        """Each attempt is tested once, at the first full interval past ``restart[0]`` sequences."""
        if self.settings.recipe.restart is None:
            return False
        sequences, max_cost_bits = self.settings.recipe.restart
        origin = max((record["sequences"] for record in history if "restart" in record), default=0)
        overshoot = latest_record["sequences"] - origin - sequences
        return (
            0 <= overshoot < self.review_interval * self.batch_size
            and self._compute_interval_cost([*history, latest_record]) > max_cost_bits
        )

    def _compute_interval_cost(self, records: Sequence[Record]) -> float:
        """The last interval's mean cost. A budget that ended inside it has split it into several records."""
        first_step = records[-1]["step"] - self.review_interval
        interval_records = [
            record for record in records if record["step"] > first_step and "cost_bits" in record
        ]
        step_counts = [
            end - begin
            for begin, end in pairwise([first_step, *(record["step"] for record in interval_records)])
        ]
        return fmean([record["cost_bits"] for record in interval_records], step_counts)
