"""The tasks' training on the Triton backend, against the CPU backend."""

import json
import os
from dataclasses import replace

import pytest
import torch

import fused_ntm
from fused_ntm import tasks
from fused_ntm.tasks.job import TaskJob
from tests.support.cuda import count_graph_replays
from tests.training.regression import assert_same_state

LOSS_TOLERANCE = 1e-5  # relative, in float32, from the same weights and batches


@pytest.fixture
def log_every_step(monkeypatch):
    monkeypatch.setattr(TaskJob, "steps_per_epoch", 1)


def train_steps(task, step_count, output_directory, device, model="ntm-lstm", preset="fast", **options):
    task = tasks.TASKS.get(task, task)
    sequences = step_count * task.recipe(model, preset).batch_size
    return tasks.train(
        task, model=model, preset=preset, sequences=sequences, out=output_directory, device=device, **options
    )


def read_losses(run):
    lines = (run.folder.path / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["cost_bits"] for line in lines]


class ShortCopy(tasks.Copy):
    """The copy task's model and optimizer, on batches that are small enough to interpret."""

    name = "short-copy"
    sizes = {"length": tasks.Size(1, 2)}  # noqa: RUF012

    def recipe(self, model, preset):
        return replace(super().recipe(model, preset), batch_size=1)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
@pytest.mark.long
@pytest.mark.parametrize("task", [ShortCopy(), "copy"])
@pytest.mark.usefixtures("log_every_step")
def test_interpreter_losses_match_cpu(tmp_path, task):
    pytest.importorskip("triton")
    expected = read_losses(train_steps(task, 3, tmp_path / "cpu", "cpu"))
    with fused_ntm.use_backend("triton"):
        actual = read_losses(train_steps(task, 3, tmp_path / "triton", "cpu"))
    assert len(actual) == 3
    assert actual == pytest.approx(expected, rel=LOSS_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.usefixtures("log_every_step")
def test_graph_replay_losses_match_cpu(tmp_path):
    expected = read_losses(train_steps("copy", 20, tmp_path / "cpu", "cpu"))
    with count_graph_replays() as replay:
        actual = read_losses(train_steps("copy", 20, tmp_path / "cuda", "cuda"))
    assert replay.call_count >= 4
    assert len(actual) == 20
    assert actual == pytest.approx(expected, rel=LOSS_TOLERANCE)


@pytest.mark.gpu
def test_graph_replays_solve_copy(tmp_path):
    with count_graph_replays() as replay:
        run = tasks.train("copy", out=tmp_path, device="cuda")
    assert run.solved
    assert replay.call_count == run.trainer_state.step - 20  # the first step of each length is eager
    assert run.evaluate(length=20).wrong_bits < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("task", "model", "preset"),
    [
        *[(task, "ntm-lstm", "fast") for task in tasks.TASKS],
        ("copy", "ntm-lstm", "paper"),
        ("copy", "ntm-feedforward", "fast"),
        ("copy", "lstm", "fast"),
    ],
)
def test_graph_replays_resume_bitwise(tmp_path, task, model, preset):
    options = {"device": "cuda", "model": model, "preset": preset}
    with count_graph_replays() as replay:
        expected = train_steps(task, 40, tmp_path / "uninterrupted", **options)
    assert replay.call_count > 0
    train_steps(task, 25, tmp_path / "resumed", **options)
    actual = train_steps(task, 40, tmp_path / "resumed", resume=True, **options)
    assert_same_state(actual.folder, expected.folder)


def test_job_with_overridden_loss_is_not_captured(tmp_path):
    class CountingJob(TaskJob):
        def loss(self, model, batch, team):
            self.call_count += 1
            return super().loss(model, batch, team)

    run = train_steps("copy", 1, tmp_path, "cpu")
    batch = run.task.sample_training_batch(2)
    torch.testing.assert_close(TaskJob(run.task, run.settings, 4).get_graph_inputs(batch), tuple(batch))
    assert CountingJob(run.task, run.settings, 4).get_graph_inputs(batch) is None
