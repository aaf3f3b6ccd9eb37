"""The training loop: intervals of steps, a log record after each, and checkpoints that resume bitwise."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from fused_ntm.training.cuda_graphs import StepGraphs
from fused_ntm.training.distributed import DistributedContext
from fused_ntm.training.job import Job, Record, Review
from fused_ntm.training.optimizers import ClippedOptimizer, OptimizerSettings
from fused_ntm.training.randomness import RandomStream, use_seed
from fused_ntm.training.run_directory import FileInUseError, RunDirectory, RunError, report_parse_errors

MAX_CONSECUTIVE_SKIPS = 10
CHECKPOINT_SECONDS = 1.0
CHECKPOINT_TIME_FRACTION = 0.02  # the most that saving may take of the run's time
_RANK_STRIDE = 2**24 + 1  # between the ranks' dropout seeds; the CPU generator uses only 32 bits


@dataclass
class TrainerState:
    """A run's progress. The field names are the keys of a checkpoint's "position"."""

    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    origin: int = 0  # the step of the latest restart, from which the schedule counts
    done: bool = False  # set by `Review.done`, not by the end of the budget


class Trainer:
    """Trains ``model``, from the checkpoint in ``directory`` if there is one. Rank 0 must hold its lock."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerSettings,
        directory: RunDirectory,
        context: DistributedContext,
        seed: int,
    ) -> None:
        self.model, self.directory, self.context, self.seed = model, directory, context, seed
        self.optimizer = ClippedOptimizer(model, optimizer, capturable=context.device.type == "cuda")
        self.state = TrainerState()
        self.best_weights: dict[str, Tensor] | None = None
        self.best_step: int | None = None
        self.history: list[Record] = []
        self._start_time, self._next_save_time = 0.0, -math.inf
        self._unsaved_checkpoint: dict[str, Any] | None = None  # on rank 0, as of the last review
        self._checkpoint = checkpoint = context.run_on_main_process(
            lambda: directory.read_checkpoint() if directory.checkpoint_file.exists() else None
        )
        if checkpoint:
            with report_parse_errors(directory.checkpoint_file):
                model.load_state_dict(checkpoint["model"])
                self.optimizer.load_state_dict(checkpoint["optimizer"])
                self.state = TrainerState(**checkpoint["position"])
                self.best_weights, self.best_step = checkpoint["best"], checkpoint.get("best_step")

    def run_job(self, job: Job, progress: Callable[[Record], None] | None = None) -> None:
        """Train until ``job`` is done or its budget ends. Rank 0 passes each record to ``progress``."""
        self.history = self.context.run_on_main_process(partial(self._restore_history, job))
        self._checkpoint = None
        self._start_time = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0)
        try:
            self._run_intervals(job, progress)
        except BaseException:  # Ctrl-C or an error: save every interval that was reported
            with suppress(RunError):
                self._save_checkpoint(wait=True)
            raise

    def _restore_history(self, job: Job) -> list[Record]:
        """Rewrite the log without the records of the steps that will be repeated."""
        history = self.directory.read_history(self._checkpoint) if self._checkpoint else []
        if self._checkpoint and "metrics" not in self._checkpoint:
            history = job.recover_history(self._checkpoint, history)
        self.directory.write_metrics(history)
        return history

    def _run_intervals(self, job: Job, progress: Callable[[Record], None] | None) -> None:
        state, context = self.state, self.context
        model = context.wrap_model(self.model.train())
        run_step = partial(self._run_step, job, model)
        # DDP's all-reduce runs in hooks on the host, which a replay would skip.
        uses_graphs = context.device.type == "cuda" and context.world_size == 1
        graphs = StepGraphs(run_step, context.device) if uses_graphs else None
        if context.world_size > 1:
            # DDP rebuilds its buckets after the first backward, which changes the order of summation.
            # Without this warm-up, a resumed run would round differently from an uninterrupted one.
            with use_seed(self.seed, RandomStream.TRAINING, context.device), torch.enable_grad():
                job.loss(model, job.batch(0), context).backward()
            self.optimizer.zero_grad()
        while state.step < job.steps and not state.done:
            self.model.train()
            losses = self._count_steps(self._run_interval(job, run_step, graphs))
            review = context.run_on_main_process(partial(self._review_model, job, losses))
            state.done = review.done
            if review.restart is not None:
                self.model.load_state_dict(review.restart)
                self.optimizer.reset_state()
                state.origin = state.step
            context.run_on_main_process(partial(self._record_interval, job, review, progress))
        self.model.eval()

    def _run_interval(self, job: Job, run_step: Callable[[Any], Tensor], graphs: StepGraphs | None) -> Tensor:
        """Run the steps up to the next review. Returns their results [steps, 2], still on the device."""
        state, context = self.state, self.context
        results = []
        with use_seed(self.seed, RandomStream.TRAINING, context.device) as seed_step, torch.enable_grad():
            for step in range(state.step, job.get_next_review_step(state.step)):
                seed_step(step)
                batch = job.batch(step)
                if context.rank:
                    seed_step(step + context.rank * _RANK_STRIDE)
                self.optimizer.set_learning_rate(step - state.origin)
                if graphs is not None and (inputs := job.get_graph_inputs(batch)) is not None:
                    results.append(graphs.run_step(inputs))
                else:
                    results.append(run_step(batch))
        return context.all_reduce_mean(torch.stack(results))

    def _run_step(self, job: Job, model: nn.Module, batch: Any) -> Tensor:
        """Forward, backward and update, which a CUDA graph can capture. Returns [loss, is_skipped]."""
        loss = job.loss(model, batch, self.context)
        loss.backward()
        return torch.stack([loss.detach(), self.optimizer.step()])

    def _count_steps(self, results: Tensor) -> list[float]:
        """Advance `state`, and return the losses of the steps that were not skipped."""
        state, losses = self.state, []
        for loss, is_skipped in results.tolist():
            state.step += 1
            state.skipped += int(is_skipped)
            state.skipped_in_a_row = state.skipped_in_a_row + 1 if is_skipped else 0
            if state.skipped_in_a_row == MAX_CONSECUTIVE_SKIPS:
                suffix = "; its last valid checkpoint is kept" if self.history else ""
                raise RunError(
                    f"the run in {self.directory.path} stopped at step {state.step}, after "
                    f"{MAX_CONSECUTIVE_SKIPS} consecutive non-finite gradients{suffix}"
                )
            if not is_skipped:
                losses.append(loss)
        return losses

    @torch.no_grad()
    def _review_model(self, job: Job, losses: list[float]) -> Review:
        review = job.review(self.model.eval(), self.state.step, fmean(losses or [math.nan]), self.history)
        if review.best:
            self.best_weights, self.best_step = self._copy_weights(), self.state.step
        return review

    def _record_interval(self, job: Job, review: Review, progress: Callable[[Record], None] | None) -> None:
        """Log ``review``, and save a checkpoint if one is due."""
        state = self.state
        seconds = round(time.monotonic() - self._start_time, 3)
        # JSON has no infinity, nor NaN, which is the mean of an interval whose steps were all skipped.
        fields = {
            name: value
            for name, value in review.fields.items()
            if not isinstance(value, float) or math.isfinite(value)
        }
        record = {"step": state.step, "skipped": state.skipped, "seconds": seconds, **fields}
        self.history.append(record)
        self._unsaved_checkpoint = {
            "model": self._copy_weights(),
            "best": self.best_weights,
            "best_step": self.best_step,
            "optimizer": self.optimizer.state_dict(),
            "position": asdict(state),
        }
        self.directory.append_metrics(record)
        if state.done or state.step == job.steps:
            self._save_checkpoint(wait=True)
        elif review.restart is not None or time.monotonic() >= self._next_save_time:
            with suppress(FileInUseError):  # a later interval saves instead
                self._save_checkpoint(wait=False)
        if progress:
            progress(record)

    def _copy_weights(self) -> dict[str, Any]:
        return {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}

    def _save_checkpoint(self, *, wait: bool) -> None:
        if (checkpoint := self._unsaved_checkpoint) is None:
            return
        start_time = time.monotonic()
        history = [record for record in self.history if record["step"] <= checkpoint["position"]["step"]]
        try:
            self.directory.write_checkpoint(checkpoint, history, wait=wait)
        finally:
            duration = time.monotonic() - start_time
            self._next_save_time = start_time + max(CHECKPOINT_SECONDS, duration / CHECKPOINT_TIME_FRACTION)
        self._unsaved_checkpoint = None
