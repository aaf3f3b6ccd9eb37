"""Training under other builds and settings of torch, and on other file systems."""

import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.serialization import config

from fused_ntm import benchmark, tasks, text
from fused_ntm.training import RunDirectory, RunError, loop, run_directory
from tests.text.samples import BOOK, TINY
from tests.training.regression import train_regression


def test_training_without_torch_distributed(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for name in ("is_torchelastic_launched", "is_initialized", "get_rank", "get_world_size"):
        monkeypatch.delattr(torch.distributed, name)
    assert train_regression(RunDirectory(tmp_path), 3).step == 3


@pytest.mark.parametrize(
    "settings",
    [{"save.compute_crc32": False}, {"load.mmap": True}, {"save.storage_alignment": 4096}],
    ids=str,
)
def test_checkpoint_loads_under_serialization_settings(tmp_path, settings):
    with config.patch(settings):
        train_regression(RunDirectory(tmp_path), 3)
        train_regression(RunDirectory(tmp_path), 6)
    assert train_regression(RunDirectory(tmp_path), 9).step == 9


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_training_without_flock(tmp_path, monkeypatch, caplog, error_number):
    def refuse_lock(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    train_regression(RunDirectory(tmp_path), 3)  # leaves the lock file
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse_lock)
    assert train_regression(RunDirectory(tmp_path), 6).step == 6
    assert "has no file locks" in caplog.text


@pytest.mark.parametrize("failure_count", [5, 1000])
def test_training_continues_while_reader_blocks_replacement(tmp_path, monkeypatch, failure_count):
    failures, replace = iter(range(failure_count)), Path.replace

    def replace_unless_open(source, target):
        if target.name == "checkpoint.pt" and next(failures, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    if failure_count == 5:
        train_regression(RunDirectory(tmp_path), 150)
    else:
        monkeypatch.setattr(run_directory, "REPLACE_TIMEOUT", 0)
        with pytest.raises(RunError, match=r"its new version is .*checkpoint\.pt\.partial"):
            train_regression(RunDirectory(tmp_path), 150)
        (tmp_path / "checkpoint.pt.partial").rename(tmp_path / "checkpoint.pt")
    assert RunDirectory(tmp_path).read_checkpoint()["position"]["step"] == 150


def test_benchmark_runs_under_tf32_and_leaves_flags_inherited(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert len(benchmark.survey(["read"], compile=False, seconds=1e-4, batch=2).cases) == 2
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_library_calls_change_no_process_setting(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    from fused_ntm import plots

    def get_settings():
        return (
            torch.get_num_threads(),
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            torch.is_grad_enabled(),
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.cudnn.rnn.fp32_precision,
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            repr(dict.items(matplotlib.rcParams)),  # reading the key "backend" would select one
        )

    expected = get_settings()
    (tmp_path / "book.txt").write_text(BOOK, encoding="utf-8")
    text.train(tmp_path / "book.txt", out=tmp_path / "text", epochs=1, **TINY).generate(length=3)
    tasks.train("copy", out=tmp_path / "copy", sequences=4, device="cpu").evaluate(sequences=2)
    plots.learning_curves(tmp_path / "copy").savefig(tmp_path / "learning.png")
    benchmark.survey(["read"], compile=False, seconds=1e-4, batch=2)
    assert get_settings() == expected
