"""The suite in bench/, from its command line to its results file."""

import subprocess
import sys
from pathlib import Path

import pytest

from fused_ntm.benchmark import Results
from fused_ntm.benchmark.results import FORCED, FUSED

ROOT = Path(__file__).parents[2]
CASE_NAME = "gru-T37-B3-I19-U77-train"


@pytest.mark.long
def test_suite_saves_and_prints_case_and_metric(tmp_path):
    path = tmp_path / "results.json"
    options = ["-k", f"{CASE_NAME} or saved_bytes", "--device=cpu", "--seconds=1e-4"]
    command = [sys.executable, "-X", "utf8", "-m", "pytest", "bench", *options, f"--results={path}"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stdout + process.stderr
    results = Results.load(path)
    (case,), (metric,), (run,) = results.cases, results.metrics, results.runs
    assert (case.name, list(case.timings)) == (CASE_NAME, [FUSED, FORCED, "torch"])
    assert metric.value > 0
    assert run["command"] == f"pytest bench -k '{CASE_NAME} or saved_bytes' --device=cpu --seconds=1e-4"
    assert f"| {CASE_NAME} |" in process.stdout
    assert metric.note in process.stdout
