"""The training loop, its optimizers and the run directory, independent of any application."""

from fused_ntm.training.distributed import DistributedContext
from fused_ntm.training.graves import GravesRMSProp
from fused_ntm.training.job import Job, Record, Review
from fused_ntm.training.loop import Trainer, TrainerState
from fused_ntm.training.optimizers import ClippedOptimizer, OptimizerSettings
from fused_ntm.training.randomness import RandomStream, use_seed
from fused_ntm.training.run_directory import Curves, RunDirectory, RunError, RunMetadata, report_parse_errors
from fused_ntm.training.session import Session, open_run
from fused_ntm.training.validation import choose_device

__all__ = [
    "ClippedOptimizer",
    "Curves",
    "DistributedContext",
    "GravesRMSProp",
    "Job",
    "OptimizerSettings",
    "RandomStream",
    "Record",
    "Review",
    "RunDirectory",
    "RunError",
    "RunMetadata",
    "Session",
    "Trainer",
    "TrainerState",
    "choose_device",
    "open_run",
    "report_parse_errors",
    "use_seed",
]
