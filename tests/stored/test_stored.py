"""Files that earlier releases wrote load completely, and give the values that those releases gave."""

import json
from pathlib import Path

import pytest
import torch

import fused_ntm
import fused_ntm.nn
from fused_ntm import benchmark
from tests.stored.observations import observe_module, observe_task_run, observe_text_run

DIRECTORY = Path(__file__).with_name("format-1")
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
LAYERS = ["NTM-lstm", "NTM-gru", "NTM-feedforward", "NTMCell", "LSTM", "GRU", "LSTMCell", "GRUCell"]
OPS = ["content_weights", "address", "read", "write", "lstm_cell", "gru_cell", "linear"]
OPS += ["rnn_layer", "ntm_sequence"]

requires_exporting_torch = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch does not load the programs that a later torch exported"
)


def run_cli(arguments):
    from fused_ntm.cli import main  # `make gpu-check` collects this module without typer

    return main(arguments)


def load_expected(group, name):
    return torch.load(DIRECTORY / group / "expected.pt", weights_only=True)[name]


def assert_same_run(actual, expected):
    """A later release may log more fields."""
    records = zip(actual["metrics"], expected["metrics"], strict=True)
    metrics = [{name: record[name] for name in expected_record} for record, expected_record in records]
    torch.testing.assert_close(actual | {"metrics": metrics}, expected, **TOLERANCE)


@pytest.mark.parametrize("suffix", ["", "-called"])
@pytest.mark.parametrize("name", LAYERS)
def test_pickled_layer_gives_stored_outputs_and_gradients(name, suffix):
    layer = torch.load(DIRECTORY / "layers" / f"{name}{suffix}.pt", weights_only=False)
    expected = load_expected("layers", name)
    inputs = expected.pop("inputs")
    assert type(layer) is getattr(fused_ntm, name.partition("-")[0])
    assert repr(layer) == expected.pop("repr")
    for backend_name in ("auto", "cpu", "reference"):
        with fused_ntm.use_backend(backend_name):
            torch.testing.assert_close(observe_module(layer, inputs), expected, **TOLERANCE)


def test_state_and_trace_load_with_weights_only():
    state, trace = (
        torch.load(DIRECTORY / "layers" / f"{name}.pt", weights_only=True)
        for name in ("NTMState", "NTMTrace")
    )
    assert (type(state), type(trace)) == (fused_ntm.NTMState, fused_ntm.NTMTrace)
    assert type(trace.state) is fused_ntm.NTMState
    torch.testing.assert_close(trace._asdict(), load_expected("layers", "NTMTrace"), rtol=0, atol=0)
    ntm = torch.load(DIRECTORY / "layers" / "NTM-lstm.pt", weights_only=False)
    next_output = ntm(*load_expected("layers", "NTM-lstm")["inputs"], state)[0]
    actual = {"fields": state._asdict(), "next_output": next_output}
    torch.testing.assert_close(actual, load_expected("layers", "NTMState"), **TOLERANCE)


@pytest.fixture(scope="module")
def programs():
    return {path.stem: torch.export.load(path) for path in (DIRECTORY / "programs").glob("*.pt2")}


@requires_exporting_torch
def test_exported_programs_hold_every_op(programs):
    targets = {str(node.target) for program in programs.values() for node in program.graph.nodes}
    actual = {target.split(".")[1] for target in targets if target.startswith("fused_ntm.")}
    assert actual == {"pack_lengths", *OPS, *(f"{name}_backward" for name in OPS)}


@requires_exporting_torch
@pytest.mark.parametrize("name", ["layers", "functions"])
def test_exported_program_gives_stored_outputs_and_gradients(programs, name):
    expected = load_expected("programs", name)
    inputs = expected.pop("inputs")
    torch.testing.assert_close(observe_module(programs[name].module(), inputs), expected, **TOLERANCE)


@requires_exporting_torch
def test_exported_backward_ops_give_stored_gradients(programs):
    expected = load_expected("programs", "backward")
    torch.testing.assert_close(
        programs["backward"].module()(*expected["inputs"]), expected["outputs"], **TOLERANCE
    )


@pytest.mark.parametrize("name", ["adam", "graves", "rmsprop", "restarted"])
def test_task_run_evaluates_and_resumes_to_stored_values(tmp_path, name):
    actual = observe_task_run(DIRECTORY / "task_runs" / name, tmp_path / "run")
    assert_same_run(actual, load_expected("task_runs", name))


@pytest.mark.parametrize("name", ["lstm", "gru-chars", "ntm", "classic"])
def test_text_run_generates_and_resumes_to_stored_values(tmp_path, name):
    actual = observe_text_run(DIRECTORY / "text_runs" / name, tmp_path / "run")
    expected = load_expected("text_runs", name)
    assert actual.pop("stories") == expected.pop("stories")
    assert_same_run(actual, expected)


@pytest.mark.parametrize(
    ("run", "field"), [("task_runs/restarted", "cost_bits"), ("text_runs/lstm", "perplexity")]
)
def test_learning_curve_shows_stored_log(run, field):
    records = map(json.loads, (DIRECTORY / run / "metrics.jsonl").read_text().splitlines())
    curve = fused_ntm.plots.learning_curves(DIRECTORY / run).axes[0].lines[-1]
    assert list(curve.get_ydata()) == [record[field] for record in records]


@pytest.mark.long
@pytest.mark.parametrize(("run", "file_count"), [("task_runs/adam", 3), ("text_runs/ntm", 1)])
def test_plot_command_draws_stored_run(tmp_path, run, file_count):
    assert run_cli(["plot", str(DIRECTORY / run), "--out", str(tmp_path), "--device", "cpu"]) == 0
    assert len(list(tmp_path.glob("*.png"))) == file_count


def test_results_file_loads_and_compares(capsys):
    path = DIRECTORY / "results" / "results.json"
    results, stored = benchmark.Results.load(path), json.loads(path.read_text())
    assert len(results.cases) + len(results.metrics) == len(stored["results"])
    assert (results.runs, [metric.value for metric in results.metrics]) == (stored["runs"], [1.5])
    assert run_cli(["bench", "--compare", str(path), str(path)]) == 0
    assert not capsys.readouterr().err
    for case in results.cases:
        expected = load_expected("results", case.name)
        assert case.verdict == expected["verdict"]
        assert case.get_speedup() == pytest.approx(
            expected["speedup"], rel=2e-3
        )  # the file keeps four digits
