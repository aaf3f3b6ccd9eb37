"""Training steps that are replayed as CUDA graphs, against the same steps run eagerly."""

from functools import partial

import pytest
import torch

from fused_ntm.training import Review, RunDirectory, cuda_graphs, loop
from tests.support.cuda import count_graph_replays, forbid_synchronization
from tests.training.regression import Regression, assert_same_state, train_regression

pytestmark = pytest.mark.gpu

SHAPE_COUNT = 3
train_on_gpu = partial(train_regression, device="cuda")


class EagerRegression(Regression):
    """Has several batch shapes, and restarts at its first review."""

    def batch(self, step):
        return (super().batch(step)[step % SHAPE_COUNT :],)

    def loss(self, model, batch, team):
        return super().loss(model, batch[0], team)

    def review(self, model, step, loss, history):
        weights = {name: torch.ones_like(value) for name, value in model.state_dict().items()}
        return Review({"loss": loss}, restart=weights if step == self.review_interval else None)


class CapturableRegression(EagerRegression):
    def get_graph_inputs(self, batch):
        return batch


@pytest.fixture
def directories(tmp_path):
    return RunDirectory(tmp_path / "actual"), RunDirectory(tmp_path / "expected")


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "graves"])
def test_replays_match_eager_steps_with_dropout_schedule_skips_and_restart(directories, optimizer):
    options = {"optimizer": optimizer, "nan_steps": (4, 20, 71)}
    with count_graph_replays() as replay:
        train_on_gpu(directories[1], 120, job_type=EagerRegression, **options)
        assert replay.call_count == 0
        state = train_on_gpu(directories[0], 120, job_type=CapturableRegression, **options)
        assert replay.call_count == 120 - SHAPE_COUNT
    assert (state.skipped, state.origin) == (3, 50)
    assert_same_state(*directories)


def test_replays_resume_bitwise(directories):
    for step_count in (31, 120):
        train_on_gpu(directories[0], step_count, job_type=CapturableRegression)
    train_on_gpu(directories[1], 120, job_type=CapturableRegression)
    assert_same_state(*directories)


def test_shapes_beyond_max_graphs_run_eagerly(directories, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 1)
    with count_graph_replays() as replay:
        train_on_gpu(directories[0], 30, job_type=CapturableRegression)
    assert replay.call_count == 30 // SHAPE_COUNT - 1
    train_on_gpu(directories[1], 30, job_type=EagerRegression)
    assert_same_state(*directories)


def test_replays_do_not_synchronize(directories, monkeypatch):
    run_interval = loop.Trainer._run_interval

    def run_interval_without_synchronization(*arguments):
        with forbid_synchronization():
            return run_interval(*arguments)

    monkeypatch.setattr(loop.Trainer, "_run_interval", run_interval_without_synchronization)
    assert train_on_gpu(directories[0], 60, job_type=CapturableRegression).step == 60
