"""What each process does under torchrun, for test_distributed.py. It writes to the working directory."""

import atexit
import json
import os
import sys
from pathlib import Path

import torch

from fused_ntm import tasks
from fused_ntm.tasks.job import TaskJob
from fused_ntm.training import RunDirectory, RunError, run_directory
from tests.training.regression import Regression, train_regression


def train_first_steps(directory):
    """Twenty steps of the copy task, whose gradients are all clipped, with a record for each."""
    TaskJob.steps_per_epoch = 1
    try:
        return tasks.train("copy", sequences=80, out=directory, device="cpu")
    finally:
        del TaskJob.steps_per_epoch


def capture_error(call):
    try:
        call()
    except (RunError, ValueError) as error:
        return str(error)


class RecordingRegression(Regression):
    def loss(self, model, batch, team):
        observations.update(batch=batch.tolist(), noise=torch.rand(()).item())
        return super().loss(model, batch, team)


def record_thread_names():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    Path(f"threads-{rank}.txt").write_text("".join(names))


if __name__ == "__main__":
    rank, observations = int(os.environ["RANK"]), {}
    atexit.register(record_thread_names)  # first, so that it runs last
    if rank:
        run_directory._report_write_errors = None  # every write goes through it
    if sys.argv[1] == "all":
        from fused_ntm.cli import main

        observations["weights"] = train_first_steps("copy").model.heads.bias.tolist()
        observations["existing_run_error"] = capture_error(
            lambda: tasks.train("copy", out="copy", device="cpu")
        )
        observations["indivisible"] = capture_error(
            lambda: tasks.train("copy", preset="paper", out="indivisible", device="cpu")
        )
        observations["status"] = main(["train", "recall", "--sequences", "16", "--device", "cpu"])
    for steps in (7, 20):
        train_regression(RunDirectory("resumed"), steps)
    train_regression(RunDirectory("uninterrupted"), 20)
    observations["skipped"] = train_regression(RunDirectory("skips"), 5, nan_steps=[2]).skipped
    train_regression(RunDirectory("noise"), 1, job_type=RecordingRegression)
    Path(f"rank-{rank}.json").write_text(json.dumps(observations))
