"""`tune` from end to end. Without a GPU it compiles for sm_90 and interprets; only the timer is replaced."""

import itertools
import os
import time

import pytest
import torch

import fused_ntm
from fused_ntm.benchmark import tune
from fused_ntm.benchmark.tuning.workers import Worker, WorkerError
from tests.benchmark import fake_timers
from tests.conftest import TRITON
from tests.support.parameters import long_without_gpu

pytest.importorskip("triton")

from fused_ntm.benchmark.tuning import problems, runner, trials
from fused_ntm_kernels.gpu.rnn import config, launchers, tuning_table
from fused_ntm_kernels.gpu.rnn.backward import launch_rnn_backward
from fused_ntm_kernels.gpu.rnn.config import Partition
from fused_ntm_kernels.gpu.runtime.device import get_device_info

on_triton = pytest.mark.parametrize("backend", [TRITON], indirect=True)
SMALL_SIZES = {"cells": "gru", "precisions": torch.bfloat16, "hidden_sizes": 20, "batch_sizes": 1}


@pytest.fixture(autouse=True)
def tuning_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_NTM_TUNING_DIR", str(tmp_path))
    tuning_table.clear_cache()
    yield tmp_path
    tuning_table.clear_cache()


def read_entries(report, device):
    return tuning_table.read_table(report.path, get_device_info(torch.device(device)))


@on_triton
@long_without_gpu
def test_tune_saves_fastest_candidates_for_dispatch(backend, tuning_directory):
    report = tune(**SMALL_SIZES, device=backend.device, timer=fake_timers.time_by_formula)
    assert (report.failures, report.remaining, report.path.parent) == ([], [], tuning_directory)
    assert read_entries(report, backend.device) == report.entries
    assert [entry.batch_sizes for entry in report.entries] == [(1, 1), (2, 2)]
    entry = report.entries[0]
    assert (entry.forward, entry.backward.reduce_scatter) == (Partition(1, 32), True)
    # 1.05 (50 + T) = 3 T at T = 26.9
    assert entry.min_lengths == dict.fromkeys(tuning_table.MODES, 27) | {"inference": None}

    layer = fused_ntm.GRU(3, 20, device=backend.device, dtype=torch.bfloat16)
    input = torch.zeros(2, 1, 3, device=backend.device, dtype=torch.bfloat16)
    assert str(report.path) in fused_ntm.explain(layer, input).reason
    selected = launchers.select_config(config.LayerKey("GRU", "bfloat16", 20), 0, 1, input.device, True)
    assert selected.variant == "reduce-scatter"


@pytest.mark.long
@on_triton
def test_tune_keeps_entries_after_crash_and_interrupt(backend):
    def interrupt_second_layer(completed_count, total, description):
        if completed_count:
            raise KeyboardInterrupt

    sizes = SMALL_SIZES | {"hidden_sizes": [20, 24], "device": backend.device}
    with pytest.raises(KeyboardInterrupt):
        tune(**sizes, timer=fake_timers.time_with_failures, progress=interrupt_second_layer)
    report = tune(**sizes | {"hidden_sizes": 17}, timer=fake_timers.time_with_failures)
    entries = read_entries(report, backend.device)
    assert [entry.hidden_sizes[0] for entry in entries] == [17, 17, 20, 20]
    assert not any(entry.backward.reduce_scatter for entry in entries)
    assert report.failures
    assert all("reduce_scatter=True): its process ended with status 3" in text for text in report.failures)


@on_triton
def test_tune_time_limit_rejects_no_candidate(backend):
    report = tune(**SMALL_SIZES, device=backend.device, seconds=0.2)
    assert (report.entries, report.failures, len(report.remaining)) == ([], [], 2)


@on_triton
@pytest.mark.parametrize("factor", [1.2, torch.nan])
def test_candidate_with_a_wrong_gradient_is_rejected_before_timing(backend, factor, monkeypatch):
    kernels = fused_ntm.backends.load_backend("triton")

    def run_wrong_backward(*arguments):
        launch_rnn_backward(*arguments)
        arguments[-1].initial_state.hidden.mul_(factor)

    monkeypatch.setattr(kernels, "launch_rnn_backward", run_wrong_backward)
    problem = problems.Problem("GRU", "float16", (4, 4), (2, 2))
    outcome = trials.evaluate_candidate(problem, Partition(2, 32), torch.device(backend.device), timer=None)
    assert "relative error against float64" in outcome


@on_triton
def test_check_at_batch_size_1_has_no_zero_gradient(backend):
    for hidden_size in range(17, 27):
        layer = config.LayerKey("GRU", "float16", hidden_size)
        for _, expected in trials._prepare_checks(layer, 1, torch.device(backend.device)):
            assert all(tensor.any() for tensor in expected)


@pytest.mark.long
def test_worker_is_replaced_after_a_timeout_an_exception_or_a_crash():
    worker = Worker({})
    try:
        for call, message in [
            ((time.sleep, 1e6), "timed out"),
            ((os._exit, 3), "status 3"),
            ((int, "x"), "ValueError"),
        ]:
            process_id = worker.call(os.getpid, timeout=60)
            with pytest.raises(WorkerError, match=message):
                worker.call(*call, timeout=0.1 if "timed" in message else 60)
            with pytest.raises(ProcessLookupError):
                os.kill(process_id, 0)
    finally:
        worker.close()


@pytest.mark.parametrize(
    ("cudnn_seconds", "expected"),
    [([2, 2, 2, 2], 4), ([2, 2, 2, 1], None), ([1, 1, 1, 1.1], 160), ([2, 0.05, 2.05, 2], 40)],
)
def test_find_min_length_follows_last_slower_length(cudnn_seconds, expected):
    assert runner.find_min_length([1, 1, 1, 1], cudnn_seconds) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("sm_count", [132, 108, 128, 46])
def test_default_grid_has_valid_candidates(sm_count):
    for problem in problems.list_problems(None, None, None, None):
        candidates = config.list_candidates(problem.layer, problem.batch_sizes[1], sm_count)
        assert all(config.is_valid_partition(problem.layer, candidate, sm_count) for candidate in candidates)
        for hidden_size, candidate in itertools.product(problem.hidden_sizes, candidates):
            layer = problem.layer._replace(hidden_size=hidden_size)
            backward = config.make_config(layer, 0, candidate, True, False)
            assert backward.slot_size > 0 or (backward.variant, backward.group_size) == ("all-gather", 1)
        assert candidates or (sm_count < 64 and problem.layer.hidden_size > 256), problem


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cells": ["RNN"]}, "cells must be some of LSTM, GRU"),
        ({"precisions": torch.float64}, "precisions must be some of"),
        ({"hidden_sizes": [1025]}, "hidden_sizes must be integers from 1 to 1024"),
        ({"hidden_sizes": 513, "precisions": torch.float32}, "from 1 to 512"),
        ({"batch_sizes": [0]}, "batch_sizes must be integers"),
        ({"batch_sizes": 2.5}, "batch_sizes must be integers"),
        ({"seconds": 0}, "seconds must be above 0"),
        ({"device": "meta"}, "needs an NVIDIA GPU"),
    ],
)
def test_tune_invalid_argument_message(arguments, message):
    with pytest.raises(ValueError, match=message):
        tune(**arguments)
