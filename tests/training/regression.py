"""A linear regression with dropout, as the smallest job for the loop."""

import torch
from torch import nn

from fused_ntm.training import Curves, Job, OptimizerSettings, RandomStream, Review, open_run, use_seed


class Regression(Job):
    curves = Curves("step", ("loss", "optional"), "squared error", "regression")

    def __init__(self, steps, nan_steps=(), done_step=None, best_steps=(), steps_per_epoch=None):
        self.steps, self.steps_per_epoch = steps, steps_per_epoch
        self.nan_steps, self.done_step, self.best_steps = nan_steps, done_step, best_steps

    def batch(self, step):
        return torch.randn(6, 3) * (torch.nan if step in self.nan_steps else 1)

    def loss(self, model, batch, team):
        assert model.training
        input = team.share(batch, 0).to(team.device)
        return (model(input) - input.sum(1, keepdim=True)).square().mean()

    def review(self, model, step, loss, history):
        assert not model.training
        done = self.done_step is not None and step >= self.done_step
        return Review({"loss": loss, "history_length": len(history)}, best=step in self.best_steps, done=done)


def train_regression(directory, steps, *, optimizer="adam", device="cpu", job_type=Regression, **options):
    with use_seed(0, RandomStream.INITIALIZATION):
        model = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 1)).to(device)
    settings = OptimizerSettings(optimizer, 1e-2, schedule=((0, 0.5), (60, 1.0), (300, 0.5)))
    with open_run("line", kind="test", out=directory.path, resume=True, device=device) as session:
        job = job_type(steps, **options)
        return session.train(model, job, settings, seed=0, settings={"optimizer": optimizer}, budget=steps)


def assert_same_state(actual, expected):
    checkpoints = [directory.read_checkpoint() for directory in (actual, expected)]
    for key in ("model", "best", "optimizer", "position"):
        torch.testing.assert_close(checkpoints[0][key], checkpoints[1][key], rtol=0, atol=0)
