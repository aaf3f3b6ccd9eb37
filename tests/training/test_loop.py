"""The loop and the run directory, on a linear regression."""

import errno
import io
import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from fused_ntm.training import Review, RunDirectory, RunError, TrainerState, loop, open_run
from tests.support.cuda import forbid_synchronization
from tests.training.regression import Regression, assert_same_state, train_regression


@pytest.fixture
def directory(tmp_path):
    return RunDirectory(tmp_path / "run")


@pytest.fixture
def expected_directory(tmp_path):
    return RunDirectory(tmp_path / "expected")


@pytest.fixture
def checkpoint_every_interval(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_TIME_FRACTION", 1)


def test_loop_reduces_loss_and_logs_each_interval(directory):
    train_regression(directory, 220)
    records = directory.read_metrics()
    assert [record["step"] for record in records] == [50, 100, 150, 200, 220]
    assert records[-1]["loss"] < records[0]["loss"] / 2


def test_done_run_ignores_larger_budget(directory):
    assert train_regression(directory, 1000, done_step=70) == TrainerState(step=100, done=True)
    assert train_regression(directory, 2000).step == 100


def test_reviews_follow_epochs_and_see_history_after_resume(directory):
    train_regression(directory, 60, steps_per_epoch=30)
    train_regression(directory, 110, steps_per_epoch=30)
    actual = [(record["step"], record["history_length"]) for record in directory.read_metrics()]
    assert actual == [(30, 0), (50, 1), (60, 2), (90, 3), (100, 4), (110, 5)]


def test_checkpoint_holds_best_and_latest_model(directory, expected_directory):
    train_regression(directory, 200, best_steps=[50, 100])
    train_regression(expected_directory, 100)
    actual, expected = directory.read_checkpoint(), expected_directory.read_checkpoint()
    torch.testing.assert_close(actual["best"], expected["model"], rtol=0, atol=0)
    assert not actual["model"]["1.weight"].equal(actual["best"]["1.weight"])
    assert expected["best"] is None


def test_all_steps_skipped_logs_valid_json(directory):
    train_regression(directory, 2, nan_steps=range(2))
    assert "NaN" not in directory.metrics_file.read_text()
    assert directory.read_metrics()[0]["skipped"] == 2


def test_log_omits_infinite_field(directory, monkeypatch):
    monkeypatch.setattr(Regression, "review", lambda *_: Review({"loss": float("inf"), "optional": 1.5}))
    train_regression(directory, 1)
    assert directory.read_metrics()[0].keys() == {"step", "skipped", "seconds", "optional"}


def test_interrupt_saves_last_complete_interval(directory, expected_directory, monkeypatch):
    class Interrupted(Regression):
        def batch(self, step):
            if step == 120:
                raise KeyboardInterrupt
            return super().batch(step)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 1e6)
    with pytest.raises(KeyboardInterrupt):
        train_regression(directory, 200, job_type=Interrupted, best_steps=[100])
    train_regression(expected_directory, 100, best_steps=[100])
    assert_same_state(directory, expected_directory)


def test_open_run_rejects_other_kind(directory):
    train_regression(directory, 1)
    opening = open_run("line", kind="text", out=directory.path, resume=True)
    with pytest.raises(RunError, match="holds a test run, not a text run"), opening:
        pass


@pytest.mark.gpu
def test_interval_does_not_synchronize(directory, monkeypatch):
    run_interval = loop.Trainer._run_interval

    def run_interval_without_synchronization(*arguments):
        with forbid_synchronization():
            return run_interval(*arguments)

    monkeypatch.setattr(loop.Trainer, "_run_interval", run_interval_without_synchronization)
    monkeypatch.setattr(Regression, "batch", lambda job, step: torch.randn(6, 3, device="cuda"))
    assert train_regression(directory, 60, device="cuda").step == 60


def test_loop_preserves_global_rng_state(directory):
    expected = torch.get_rng_state()
    train_regression(directory, 5)
    assert torch.get_rng_state().equal(expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("optimizer", ["adam", "graves", "rmsprop"])
def test_larger_budget_resumes_bitwise(directory, expected_directory, optimizer, device):
    for steps in (37, 100, 130):
        train_regression(directory, steps, optimizer=optimizer, device=device, best_steps=[50])
    train_regression(expected_directory, 130, optimizer=optimizer, device=device, best_steps=[50])
    assert_same_state(directory, expected_directory)


@pytest.mark.usefixtures("checkpoint_every_interval")
@pytest.mark.parametrize("write_count", range(5))
def test_full_disk_resumes_bitwise(directory, expected_directory, monkeypatch, write_count):
    remaining = iter(range(write_count))

    def fsync_until_full(descriptor):
        if next(remaining, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        with pytest.raises(RunError, match=r"cannot write .*: No space left"):
            train_regression(directory, 200)
    assert not list(directory.path.glob("*.partial"))
    train_regression(directory, 200)
    train_regression(expected_directory, 200)
    assert_same_state(directory, expected_directory)
    actual, expected = (
        [record["loss"] for record in run.read_metrics()] for run in (directory, expected_directory)
    )
    assert actual == expected


def test_resume_drops_truncated_log_line(directory):
    train_regression(directory, 50)
    with directory.metrics_file.open("ab") as file:
        file.write(b'{"step": 1')
    train_regression(directory, 100)
    assert [json.loads(line)["step"] for line in directory.metrics_file.read_text().splitlines()] == [50, 100]


def test_loop_counts_skipped_steps(directory):
    state = train_regression(directory, 100, nan_steps=[*range(45, 54), *range(55, 64)])
    assert state == TrainerState(step=100, skipped=18)
    assert [record["skipped"] for record in directory.read_metrics()] == [5, 18]
    assert all(record["loss"] < 10 for record in directory.read_metrics())


@pytest.mark.usefixtures("checkpoint_every_interval")
def test_ten_consecutive_skips_stop_run_across_resume(directory, expected_directory):
    train_regression(directory, 103, nan_steps=range(100, 110))
    with pytest.raises(RunError, match="step 110, after 10 consecutive non-finite gradients"):
        train_regression(directory, 200, nan_steps=range(100, 110))
    train_regression(expected_directory, 100)
    actual, expected = (run.read_checkpoint()["model"] for run in (directory, expected_directory))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_lock_excludes_second_run(directory):
    with directory.acquire_lock(), pytest.raises(RunError, match="another run is writing"):
        train_regression(RunDirectory(directory.path), 1)
    assert not directory.contains_run()


def test_open_numbered_never_reuses_name(tmp_path):
    def open_name(latest):
        return RunDirectory.open_numbered(tmp_path / "runs" / "copy", latest=latest).path.name

    assert [open_name(True), open_name(False), open_name(False), open_name(True)] == [
        "copy",
        "copy-2",
        "copy-3",
        "copy-3",
    ]
    (tmp_path / "runs" / "copy-2").rmdir()
    (tmp_path / "runs" / "copy-of-mine").mkdir()
    assert open_name(False) == "copy-4"


def serialize_checkpoint(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def edit_checkpoint(data, **changes):
    return serialize_checkpoint(torch.load(io.BytesIO(data), weights_only=True) | changes)


def flip_weight_bit(data):
    weight = torch.load(io.BytesIO(data), weights_only=True)["model"]["1.weight"]
    index = data.index(weight.numpy().tobytes())
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (flip_weight_bit, "damaged: archive member .* fails its CRC check"),
        (lambda data: edit_checkpoint(data, model={}), "damaged"),
        (lambda data: edit_checkpoint(data, extra=Path("needs unpickling")), "damaged"),
        (lambda data: serialize_checkpoint(nn.Linear(3, 1).state_dict()), "not written by fused-ntm"),
        (lambda data: serialize_checkpoint(torch.ones(3)), "not written by fused-ntm"),
        (lambda data: edit_checkpoint(data, version=3), "format version 3.*upgrade"),
        (lambda data: edit_checkpoint(data, settings={"optimizer": "graves"}), "other settings"),
    ],
)
def test_invalid_checkpoint_raises_and_is_preserved(directory, corrupt, message):
    train_regression(directory, 5)
    data = corrupt(directory.checkpoint_file.read_bytes())
    directory.checkpoint_file.write_bytes(data)
    with pytest.raises(RunError, match=message) as caught:
        train_regression(directory, 10)
    assert "\n" not in str(caught.value)
    assert directory.checkpoint_file.read_bytes() == data
    assert len(directory.read_metrics()) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [("[]", "not written by"), ('{"format": "fused-ntm run", "version": 9}', "upgrade")],
)
def test_foreign_settings_file_raises(directory, text, message):
    train_regression(directory, 1)
    directory.settings_file.write_text(text)
    with pytest.raises(RunError, match=message):
        directory.read_checkpoint()


def test_corrupt_settings_file_needs_the_copy_in_the_checkpoint(directory, caplog):
    train_regression(directory, 1)
    expected = directory.read_metadata()
    directory.settings_file.write_text("")
    assert type(directory)(directory.path).read_metadata() == expected
    assert "using the copy in checkpoint.pt" in caplog.text
    directory.checkpoint_file.unlink()
    with pytest.raises(RunError, match="damaged"):
        directory.read_metadata()
