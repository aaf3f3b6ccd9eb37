"""Training under torchrun, with local processes that communicate over the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest

from fused_ntm.training import RunDirectory
from tests.training.ranks import train_first_steps
from tests.training.regression import assert_same_state

pytest.importorskip("typer")
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
]


def run_torchrun(directory, world_size, scenario):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run(
        [sys.executable, *launcher, f"--nproc-per-node={world_size}", "-m", "tests.training.ranks", scenario],
        cwd=directory,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout, [
        json.loads((directory / f"rank-{rank}.json").read_text()) for rank in range(world_size)
    ]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("torchrun")


@pytest.fixture(scope="module")
def two_rank_results(directory):
    """Rank 1 fails if it tries to write into a run directory."""
    train_first_steps(directory / "single_process")  # first, so that the ranks find the kernels compiled
    return run_torchrun(directory, 2, "all")


def test_two_processes_match_single_process_losses(directory, two_rank_results):
    actual, expected = (
        [record["cost_bits"] for record in RunDirectory(directory / name).read_metrics()]
        for name in ("copy", "single_process")
    )
    assert len(actual) == 20
    assert actual == pytest.approx(expected, rel=1e-4)


def test_ranks_agree_except_for_dropout(two_rank_results):
    rank_0, rank_1 = (dict(observations) for observations in two_rank_results[1])
    assert rank_0.pop("noise") != rank_1.pop("noise")
    assert rank_0 == rank_1
    assert rank_0["skipped"] == 1
    assert "already holds a run" in rank_0["existing_run_error"]
    assert "batch_size 1 is not divisible by the 2 processes" in rank_0["indivisible"]


def test_train_command_writes_one_directory_and_one_result(directory, two_rank_results):
    out, (rank_0, _) = two_rank_results
    assert (rank_0["status"], out.count("Not solved")) == (0, 1)
    assert [path.name for path in (directory / "runs").iterdir()] == ["recall"]
    assert not (directory / "indivisible").exists()


def test_two_processes_resume_bitwise(directory, two_rank_results):
    assert_same_state(RunDirectory(directory / "resumed"), RunDirectory(directory / "uninterrupted"))


def test_gloo_threads_exit_before_interpreter(directory, two_rank_results):
    """A thread that is still running at interpreter shutdown intermittently aborts the process."""
    assert "gloo" not in (directory / "threads-0.txt").read_text()


@pytest.mark.long
def test_three_processes_resume_bitwise(tmp_path):
    """With three ranks, the order of summation changes the rounding."""
    run_torchrun(tmp_path, 3, "regression")
    assert_same_state(RunDirectory(tmp_path / "resumed"), RunDirectory(tmp_path / "uninterrupted"))
