"""`fused-ntm tune`, around the function that tests/benchmark/test_tuning.py covers."""

from functools import partial

import pytest

from fused_ntm import benchmark
from tests.benchmark.fake_timers import time_by_formula
from tests.conftest import TRITON

for library in ("triton", "typer", "rich", "matplotlib"):
    pytest.importorskip(library)
from fused_ntm.cli import main  # noqa: E402

SIZES = ["--cell", "gru", "--precision", "bfloat16", "--hidden-size", "20", "--batch", "1"]


@pytest.mark.long
@pytest.mark.parametrize("backend", [TRITON], indirect=True)
def test_tune_prints_entries_and_table_path(backend, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "tune", partial(benchmark.tune, timer=time_by_formula))
    assert main(["tune", *SIZES, "--device", backend.device, "--directory", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split() == ["GRU", "bfloat16", "20", "1", "0.84x", "-", "2.51x", "27"]
    assert lines[-1] == f"Saved in {next(tmp_path.glob('*.json'))}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "cuda:99"], "cuda:99"),
        (["--device", "gpu"], "gpu"),
        (["--hidden-size", "5000"], "hidden_sizes must be integers from 1 to 1024"),
    ],
)
def test_tune_invalid_option_message(arguments, message, tmp_path, capsys):
    assert main(["tune", *arguments, "--directory", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
