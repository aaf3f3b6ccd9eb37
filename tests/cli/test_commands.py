import json
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fused_ntm import tasks
from tests.training.regression import assert_same_state

for library in ("typer", "rich", "matplotlib"):
    pytest.importorskip(library)
from fused_ntm.cli import console, main  # noqa: E402


def start_command(*arguments, python=(), **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, *python, "-m", "fused_ntm", *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def parse_imported_modules(stderr):
    return {line.rsplit("|", 1)[1].strip() for line in stderr.splitlines() if line.startswith("import time")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tasks.train("copy", out=tmp_path_factory.mktemp("run"), sequences=8, device="cpu")


@pytest.mark.parametrize("arguments", [[], ["--help"], ["train", "--help"]], ids=str)
def test_help_imports_no_heavy_module(arguments):
    process = start_command(*arguments, python=["-X", "importtime"])
    out, err = process.communicate()
    assert (process.returncode, out[:16]) == (0, "Usage: fused-ntm")
    assert "typer" in parse_imported_modules(err)
    assert not parse_imported_modules(err) & {"torch", "numpy", "numba", "triton", "matplotlib", "rich"}


def test_train_on_ascii_terminal_prints_summary(tmp_path):
    arguments = "train", "copy", "--sequences", 8, "--out", tmp_path / "läuft", "--device", "cpu"
    terminal = {"PYTHONIOENCODING": "ascii", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}
    process = start_command(*arguments, python=["-X", "importtime"], **terminal)
    out, err = process.communicate()
    assert process.returncode == 0, err[-1000:]
    summary, _, *table = out.splitlines()
    assert summary.startswith("Not solved: the budget ended after 8 sequences")
    assert summary.endswith(r"l\xe4uft")
    assert [row.split()[0] for row in table] == ["10", "20", "50", "120"]
    assert "8 sequences, cost" in err
    assert "--resume and a larger --sequences" in err
    assert not parse_imported_modules(err) & {"fused_ntm_kernels.gpu", "matplotlib"}


@pytest.fixture
def default_sigint_handler():
    """A shell's background job ignores SIGINT, and its child processes would inherit that."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.long
def test_train_resumes_bitwise_after_sigint_and_sigkill(tmp_path, capsys):
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    directory, log = tmp_path / "stopped", tmp_path / "stopped" / "metrics.jsonl"
    arguments = ["train", "copy", "--resume", "--out", str(directory), "--device", "cpu"]

    def count_records():
        return log.read_bytes().count(b"\n") if log.exists() else 0

    for signal_number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        expected_count = count_records() + 2
        process = start_command(*arguments, **threads)
        try:
            while count_records() < expected_count:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            assert main(arguments) == 1
            assert "another run is writing" in capsys.readouterr().err
        finally:
            process.send_signal(signal_number)
            _, err = process.communicate()
        assert process.returncode == status
        assert ("--resume continues" in err) == (signal_number == signal.SIGINT)
        assert "Traceback" not in err

    options = {"sequences": 200 * (count_records() + 1), "device": "cpu"}
    resumed = tasks.train("copy", out=directory, resume=True, **options)
    uninterrupted = tasks.train("copy", out=tmp_path / "uninterrupted", **options)
    assert_same_state(resumed.folder, uninterrupted.folder)  # the files differ in the log's elapsed seconds
    actual, expected = (
        [record["cost_bits"] for record in run.folder.read_metrics()] for run in (resumed, uninterrupted)
    )
    assert actual == expected


def test_eval_matches_python_api(run, capsys):
    arguments = ["eval", str(run.folder.path), "--length", "7", "--sequences", "5", "--device", "cpu"]
    score = run.evaluate(length=7, sequences=5)
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "task": "copy",
        "length": 7,
        "sequences": 5,
        "cost_bits": score.cost_bits,
        "wrong_bits": score.wrong_bits,
    }
    assert main(arguments) == 0
    assert capsys.readouterr().out.split()[-3:] == ["7", f"{score.cost_bits:.4f}", f"{score.wrong_bits:.3f}"]


@pytest.mark.parametrize(
    ("task", "sizes"),
    [("repeat-copy", {"length": 2, "repeats": 12}), ("recall", {"items": 9}), ("ngrams", {"length": 30})],
)
def test_eval_accepts_task_sizes(tmp_path, capsys, task, sizes):
    run = tasks.train(task, out=tmp_path, sequences=1, device="cpu")
    arguments = [
        "eval",
        str(tmp_path),
        "--sequences=3",
        "--device=cpu",
        *(f"--{k}={v}" for k, v in sizes.items()),
    ]
    score = run.evaluate(sequences=3, **sizes)
    assert main([*arguments, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed.items() >= {**sizes, "cost_bits": score.cost_bits}.items()
    assert printed.get("excess_bits") == score.excess_bits
    assert main(arguments) == 0
    assert ("above the optimum" in capsys.readouterr().out) == (task == "ngrams")


def test_progress_log_shows_rate_and_time_left_and_escapes_status(capsys, monkeypatch):
    clock = iter([100.0, 110.0])
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with console.show_progress("sequences") as update_progress:
        update_progress(1000, 9000, "first")
        update_progress(2000, 9000, "[red]\x1b[2J")
    expected = r"2,000 sequences, 100/s, [red]\x1b[2J, at most 0:01:10 left"
    assert capsys.readouterr().err.splitlines() == ["1,000 sequences, first", expected]


def test_progress_formats_very_large_budget(capsys, monkeypatch):
    clock = iter([0.0, 10.0])
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with console.show_progress("sequences") as update_progress:
        for completed in (0, 10):
            update_progress(completed, 10 + 3600 * 10**12, "")
    assert capsys.readouterr().err.endswith("at most 1,000,000,000,000:00:00 left\n")


def test_eval_json_maps_nan_to_null(run, capsys, monkeypatch):
    score = tasks.Score(float("nan"), 8.0, None, 1, {"length": 1})
    monkeypatch.setattr(tasks.Run, "evaluate", lambda *_, **__: score)
    assert main(["eval", str(run.folder.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cost_bits"] is None


def test_plot_passes_sizes_to_sequence(run, tmp_path, monkeypatch):
    titles = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: titles.append(self.get_suptitle())
    )
    assert main(["plot", str(run.folder.path), "--length", "33", "--out", str(tmp_path)]) == 0
    assert titles[-1].endswith(", length 33")


def test_plot_prints_written_files(run, tmp_path, capsys):
    assert main(["plot", str(run.folder.path), str(run.folder.path), "--out", str(tmp_path / "new")]) == 0
    files = [Path(line) for line in capsys.readouterr().out.splitlines()]
    assert [file.stem for file in files] == ["learning", "generalisation", "sequence", "sequence-2"]
    assert all(file.read_bytes().startswith(b"\x89PNG") for file in files)


def test_info_reports_unavailable_backend(capsys, monkeypatch):
    monkeypatch.setattr("fused_ntm.backends.HAS_TRITON", False)
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    for expected in (torch.__version__, "auto selects cpu", "needs Triton, which is not installed"):
        assert expected in out


def test_log_messages_are_shown_only_inside_context(capsys):
    logger = logging.getLogger("fused_ntm_kernels")
    with console.show_log_messages():
        logger.info("Compiling")
    logger.info("After the command")
    assert capsys.readouterr() == ("", "Compiling\n")


@pytest.mark.long
def test_command_reports_compilation_on_stderr(run, tmp_path):
    process = start_command(
        "eval", run.folder.path, "--sequences=1", "--device=cpu", NUMBA_CACHE_DIR=str(tmp_path)
    )
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert "compiling" in err
    assert "compiling" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "No such command"),
        ("train", "Missing argument"),
        ("train paste", "task must be one of copy"),
        ("train copy --seed x", "--seed"),
        ("train copy --sequences -1", "sequences must be at least 1"),
        ("train copy --model lisp", "ntm-lstm, ntm-feedforward"),
        ("train copy --device cuda:99", "device 'cuda:99' cannot be used"),
        ("train copy --device gpu", "device 'gpu' cannot be used"),
        ("train copy --out RUN", "already holds a run"),
        ("train copy --out RUN/settings.json", "cannot write"),
        ("eval nowhere", "not a run directory"),
        ("eval RUN/checkpoint.pt", "not a run directory"),
        ("eval RUN --length 0", "length must be at least 1"),
        ("eval RUN --items 3", "the copy task has no items"),
        ("eval no\x1bwhere", r"no\x1bwhere"),
        ("plot RUN --repeats 2", "the copy task has no repeats"),
        ("plot RUN nowhere", "not a run directory"),
    ],
)
def test_invalid_arguments_print_one_line(run, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main([token.replace("RUN", str(run.folder.path)) for token in arguments.split()]) in (1, 2)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert not list(tmp_path.iterdir())
