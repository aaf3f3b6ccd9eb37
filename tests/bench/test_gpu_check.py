"""`make gpu-check` without a GPU: its command line, and its stages on small CPU cases."""

import os
import subprocess
import sys
import time

import pytest

from bench.gpu_check import benchmarks, stages
from bench.gpu_check.__main__ import parse_options
from bench.gpu_check.benchmarks import OUT_OF_TIME, BenchmarkRun
from bench.gpu_check.workers import CRASHED, Outcome
from fused_ntm.benchmark import Results
from fused_ntm.benchmark.cases.gpu import list_gpu_check_cases
from fused_ntm.benchmark.cases.ops import MemoryOpCase
from fused_ntm.benchmark.cases.rnn import RNNCase

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only on Linux")

RUN = {"hardware": "a CPU", "versions": "torch 2", "command": "make gpu-check"}
CASE = RNNCase("GRU", 3, 2, 2, 4)
PRINT_ARGUMENTS = ["-c", "import sys; print(sys.argv[1:])"]


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """Runs the stages with Python one-liners instead of pytest and the tuner. Returns (passed, summary)."""

    def run_stages(*options, tests=PRINT_ARGUMENTS, tune=PRINT_ARGUMENTS, cases=()):
        monkeypatch.setattr(stages, "TESTS_ARGUMENTS", tests)
        monkeypatch.setattr(stages, "TUNE_ARGUMENTS", tune)
        monkeypatch.setenv("FUSED_NTM_TUNING_DIR", "restored after the test")
        check = stages.GPUCheck(parse_options([str(tmp_path), *options]), time.monotonic())
        check.run_stages(cases, RUN)
        return check.passed, (tmp_path / "summary.txt").read_text()

    return run_stages


def test_no_gpu_is_an_error(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = ["sh", stages.ROOT / ".ci" / "gpu-check", tmp_path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.endswith("gpu-check: torch finds no GPU here, so nothing was checked.\n")


@pytest.mark.parametrize(
    "option", ["--stages=test", "--stages=", "--seconds=0", "--tune-seconds=x", "--cases=("]
)
def test_invalid_option_message(option, capsys):
    with pytest.raises(SystemExit):
        parse_options(["output", option])
    assert f"argument {option.partition('=')[0]}: " in capsys.readouterr().err


def test_only_selected_stages_run(run_check, tmp_path):
    assert run_check("--stages=tune", "--tune-seconds=77")[0]
    assert {path.name for path in tmp_path.iterdir()} == {"summary.txt", "tune.txt"}
    assert (tmp_path / "tune.txt").read_text().strip() == str(
        ["--seconds", "77", "--directory", str(tmp_path / "tuning")]
    )


def test_tuner_runs_after_tests_time_out(run_check):
    hang = ["-c", "import time; time.sleep(600)"]
    passed, summary = run_check("--stages=tests,tune", "--test-seconds=1", tests=hang)
    assert not passed
    assert "tests: timed out" in summary
    assert "tune: passed" in summary


@pytest.mark.long
def test_benchmarks_run_after_failed_stages_and_past_a_failed_case(run_check, tmp_path):
    invalid_case, fail = RNNCase("GRU", 3, 2, 2, 0), ["-c", "print('FAILED test_one'); exit(2)"]
    passed, summary = run_check(tests=fail, tune=fail, cases=[invalid_case, CASE])

    assert not passed
    for expected in (
        "tests: FAILED test_one",
        "tune: failed with status 2",
        "1 measured, 1 failed, 0 dropped",
    ):
        assert expected in summary
    results = Results.load(tmp_path / "bench.json")
    assert [result.name for result in results.cases] == [CASE.name]
    assert "hidden_size" in results.unmeasured[invalid_case.name]
    assert os.environ["FUSED_NTM_TUNING_DIR"] == str(tmp_path / "tuning")


def test_baseline_that_crashes_in_compilation_is_excluded(tmp_path, monkeypatch):
    cases, excluded = [MemoryOpCase(op, 1, (2, 2)) for op in ("read", "write")], {}

    def run_jobs(function, jobs, **options):
        for job in jobs:
            if isinstance(job, benchmarks.CompileJob):
                yield Outcome(job, None, f"{CRASHED} -11" if job.case == cases[0] else "ValueError", 0)
            else:
                excluded[job[0].op] = set(job[1]) - set(benchmarks.EXCLUDED)

    monkeypatch.setattr(benchmarks, "run_jobs", run_jobs)
    benchmark_run = BenchmarkRun(cases, tmp_path)
    benchmark_run.compile_candidates(1, 0, is_tuned=True)
    benchmark_run.measure_cases(0, RUN)
    assert excluded == {"read": {"compile"}, "write": set()}


def test_cases_past_the_deadline_are_listed_as_dropped(tmp_path):
    BenchmarkRun([CASE], tmp_path).measure_cases(time.monotonic(), RUN)
    assert Results.load(tmp_path / "bench.json").unmeasured == {CASE.name: OUT_OF_TIME}
    assert OUT_OF_TIME in (tmp_path / "bench.txt").read_text()


def test_cases_are_distinct_with_and_without_graphs():
    cases = list_gpu_check_cases()
    assert len({case.name for case in cases}) == len(cases) >= 80
    assert [case.graphed for case in cases] == [True, False] * (len(cases) // 2)
