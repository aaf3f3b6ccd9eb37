"""The interface between the training loop and an application."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fused_ntm.training.distributed import DistributedContext
from fused_ntm.training.run_directory import Curves

Record = dict[str, Any]  # one line of metrics.jsonl


class Review(NamedTuple):
    """The result of `Job.review`."""

    fields: Record  # metrics to log; the loop adds `step`, `skipped` and `seconds`
    best: bool = False  # store this model in the checkpoint as "best"
    done: bool = False  # stop, and stay stopped when resumed with a larger budget
    restart: dict[str, Tensor] | None = None  # load this state_dict, and reset the optimizer and its schedule


class Job(ABC):
    """Batches, loss and validation. Its state is not checkpointed, so derive it from the step and history."""

    steps: int  # the budget
    curves: Curves
    review_interval: int = 50  # steps; the host synchronizes with the device once per interval
    steps_per_epoch: int | None = None  # `review` is also called at its multiples

    @abstractmethod
    def batch(self, step: int) -> Any:
        """Return the global batch of all processes. torch's global generator is seeded for ``step``."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any, team: DistributedContext) -> Tensor:
        """Call ``model`` once, on ``team.share`` of ``batch``. The processes' losses are averaged."""

    @abstractmethod
    def review(self, model: nn.Module, step: int, loss: float, history: Sequence[Record]) -> Review:
        """Validate ``model``, on rank 0 in evaluation mode. ``loss`` is the mean since the last review."""

    def recover_history(self, checkpoint: Mapping[str, Any], history: list[Record]) -> list[Record]:
        """Add the records that `review` depends on, if they are missing from ``history``.

        Called on rank 0, only for a ``checkpoint`` that holds no copy of the log.
        """
        return history

    def get_graph_inputs(self, batch: Any) -> tuple[Tensor, ...] | None:
        """Return the tensors of ``batch`` if a CUDA graph may replay this step, or None to run it eagerly.

        `loss` then gets a tuple of their copies on the device as its batch. It runs only twice for each
        combination of their shapes and dtypes, so it must depend on nothing else on the host, have no
        side effect there, and never synchronize.
        """
        return None

    def get_next_review_step(self, step: int) -> int:
        """The intervals do not depend on the budget, so a larger budget continues the same run."""
        intervals = filter(None, (self.review_interval, self.steps_per_epoch))
        return min(self.steps, *((step // interval + 1) * interval for interval in intervals))
