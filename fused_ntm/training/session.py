"""Starting or resuming a run: the process group, the run directory and its lock."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fused_ntm.training.distributed import DistributedContext
from fused_ntm.training.job import Job, Record
from fused_ntm.training.loop import Trainer, TrainerState
from fused_ntm.training.optimizers import OptimizerSettings
from fused_ntm.training.run_directory import RunDirectory, RunError, RunMetadata

_LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """A run directory that the processes of ``context`` have locked."""

    name: str
    kind: str
    directory: RunDirectory
    context: DistributedContext
    stored_settings: dict[str, Any] | None = None  # of the run that is being resumed
    stored_budget: int | None = None

    def check_settings_match(self, **requested_settings: Any) -> None:
        """Raise `RunError` if a value other than None differs from that of the run being resumed."""
        if self.stored_settings is None:
            return
        for name, value in requested_settings.items():
            stored_value = self.stored_settings.get(name)
            if value not in (None, stored_value):
                raise RunError(f"the run in {self.directory.path} has {name} {stored_value}, not {value}")

    def train(
        self,
        model: nn.Module,
        job: Job,
        optimizer: OptimizerSettings,
        *,
        seed: int,
        settings: Mapping[str, Any],
        budget: int,
        progress: Callable[[Record], None] | None = None,
    ) -> TrainerState:
        """Train ``model``, which is on ``context.device``, and leave it in evaluation mode.

        A new run stores ``settings`` as JSON; a resumed run keeps those that it stored.
        """
        directory, context = self.directory, self.context
        trainer = Trainer(
            model, optimizer, directory, context, seed
        )  # validates the checkpoint before any write
        metadata = RunMetadata(self.kind, dict(self.stored_settings or settings), budget, job.curves)
        context.run_on_main_process(lambda: directory.write_metadata(metadata))
        if context.is_main_process:
            processes = f" in {context.world_size} processes" if context.world_size > 1 else ""
            origin = f"step {trainer.state.step:,}" if trainer.state.step else "the start"
            _LOGGER.info(
                "Training %s on %s%s from %s, in %s",
                self.name,
                context.device,
                processes,
                origin,
                directory.path,
            )
        trainer.run_job(job, progress)
        return trainer.state


@contextmanager
def open_run(
    name: str,
    *,
    kind: str,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
) -> Iterator[Session]:
    """Lock ``out``, by default the next of ``runs/NAME``, ``runs/NAME-2``, … or with ``resume`` the latest.

    A directory that holds a run is refused without ``resume``. One that holds none starts a run either way.
    ``kind`` identifies the application, and must equal that of a resumed run.
    """
    context = DistributedContext.from_environment(device)
    with ExitStack() as stack:

        def lock_directory() -> tuple[RunDirectory, dict[str, Any] | None, int | None]:
            if out is None:
                directory = RunDirectory.open_numbered(Path("runs", name), latest=resume)
            else:
                directory = RunDirectory(out)
            stack.enter_context(directory.acquire_lock())
            if not directory.contains_run():
                return directory, None, None
            if not resume:
                raise RunError(
                    f"{directory.path} already holds a run: resume it, or choose another directory"
                )
            metadata = directory.read_metadata(kind)
            return directory, metadata.settings, metadata.budget

        directory, settings, budget = context.run_on_main_process(lock_directory)
        yield Session(name, kind, directory, context, settings, budget)
