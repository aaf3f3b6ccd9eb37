"""Resuming from a checkpoint of an older format, or without the run's other files."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fused_ntm import tasks, text
from fused_ntm.training import RunDirectory
from tests.text.samples import TINY

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "stored" / "format-1"
CORRUPTIONS = {
    "deleted": lambda log: log.unlink(),
    "truncated": lambda log: log.write_bytes(log.read_bytes()[:20]),
    "bad lines": lambda log: log.write_bytes(b'\xff\n[]\n{"step": "1"}\n{"step": 8, "perplexity": 0}\n\n'),
    "settings truncated": lambda log: log.with_name("settings.json").write_text('{"format": "fus'),
    "settings deleted too": lambda log: (log.unlink(), log.with_name("settings.json").unlink()),
}


def get_records(run):
    return [record | {"seconds": 0} for record in run.folder.read_metrics()]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("kind", ["task", "text"])
def test_run_loads_and_resumes_as_if_intact(tmp_path, kind, corruption):
    corpus_file = tmp_path / "corpus_file.txt"
    corpus_file.write_text("a b c d " * 90 + "d c b a " * 10)  # the first epoch is the best

    def train_run(name, budget):
        if kind == "text":
            return text.train(corpus_file, out=tmp_path / name, epochs=budget, resume=True, **TINY)
        return tasks.train("copy", out=tmp_path / name, sequences=4 * budget, resume=True, device="cpu")

    intact = train_run("intact", 2)
    CORRUPTIONS[corruption](shutil.copytree(tmp_path / "intact", tmp_path / "damaged") / "metrics.jsonl")
    loaded = (text if kind == "text" else tasks).load(tmp_path / "damaged", device="cpu")
    assert get_records(loaded) == get_records(intact)
    actual, expected = train_run("damaged", 3), train_run("intact", 3)
    assert get_records(actual) == get_records(expected)
    assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("corruption", ["deleted", "truncated", "bad lines"])
def test_checkpoint_without_log_copy_recovers_best_score(tmp_path, corruption):
    expected = text.load(FORMAT_1_DIRECTORY / "text_runs" / "lstm", device="cpu")
    CORRUPTIONS[corruption](shutil.copytree(expected.folder.path, tmp_path / "run") / "metrics.jsonl")
    assert text.load(tmp_path / "run", device="cpu").generate(seed=0) == expected.generate(seed=0)
    actual = text.train(FORMAT_1_DIRECTORY / "corpus.txt", out=tmp_path / "run", resume=True, device="cpu")
    assert actual.summary == pytest.approx(expected.summary, rel=1e-5)


def test_checkpoint_without_log_copy_recovers_restart(tmp_path):
    (
        shutil.copytree(FORMAT_1_DIRECTORY / "task_runs" / "restarted", tmp_path / "run") / "metrics.jsonl"
    ).unlink()
    run = tasks.train("copy", out=tmp_path / "run", resume=True, sequences=400, device="cpu")
    assert [record["sequences"] for record in run.folder.read_metrics() if "restart" in record] == [200, 400]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("adam", {"exp_avg": "mean", "exp_avg_sq": "square"}),
        ("rmsprop", {"square_avg": "square"}),
        ("graves", {"mean": "mean", "variance": "variance", "velocity": "velocity"}),
    ],
)
def test_format_1_optimizer_state_migrates_to_format_2(tmp_path, name, keys):
    directory = RunDirectory(shutil.copytree(FORMAT_1_DIRECTORY / "task_runs" / name, tmp_path / "run"))
    stored = torch.load(directory.checkpoint_file, weights_only=True)["optimizer"]
    migrated = directory.read_checkpoint()["optimizer"]
    for key, moment in keys.items():
        assert_close({name: state[key] for name, state in migrated.items()}, stored[moment], rtol=0, atol=0)

    tasks.train("copy", out=directory.path, resume=True, sequences=28, device="cpu")  # one more step
    checkpoint = torch.load(directory.checkpoint_file, weights_only=True)
    assert checkpoint["version"] == 2
    for parameter_name, state in checkpoint["optimizer"].items():
        assert state.keys() == migrated[parameter_name].keys()
        assert name == "graves" or state["step"] == stored["updates"] + 1
