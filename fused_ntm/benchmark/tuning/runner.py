"""The tuner's schedule: CPU workers compile ahead of one GPU worker, and each result is saved at once."""

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from filelock import FileLock

from fused_ntm.benchmark.results import describe_run
from fused_ntm.benchmark.tuning import TuningReport, trials
from fused_ntm.benchmark.tuning.problems import Problem
from fused_ntm.benchmark.tuning.workers import Worker, WorkerError
from fused_ntm.testing.triton_tools.sanitizer import is_interpreter_enabled
from fused_ntm_kernels.gpu.rnn import tuning_table
from fused_ntm_kernels.gpu.rnn.config import LayerKey, Partition, list_candidates
from fused_ntm_kernels.gpu.runtime.device import get_device_info

CALL_TIMEOUT = 60.0  # seconds; the first call of a subprocess also imports torch
MAX_COMPILER_COUNT = 32
MIN_SPEEDUP = 1.05  # over cuDNN, so that noise does not decide a tie against cuDNN


def find_min_length(fused_seconds: Sequence[float], cudnn_seconds: Sequence[float]) -> int | None:
    """The interpolated T from which the fused layer is faster; None if it is slower at the longest T."""
    margins = [cudnn - MIN_SPEEDUP * fused for fused, cudnn in zip(fused_seconds, cudnn_seconds)]
    slower_indices = [index for index, margin in enumerate(margins) if margin < 0]
    if not slower_indices:
        return trials.LENGTHS[0]
    if (index := slower_indices[-1]) == len(margins) - 1:
        return None
    shorter, longer = trials.LENGTHS[index : index + 2]
    return math.ceil(shorter + (longer - shorter) * margins[index] / (margins[index] - margins[index + 1]))


def _get_target(device: torch.device) -> str:
    """The architecture to compile for. Raises if the persistent kernels cannot run on ``device``."""
    if device.type == "cpu" and is_interpreter_enabled():
        return "sm_90"
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count() or torch.version.hip:
        raise ValueError(
            f"tuning needs an NVIDIA GPU, and device {str(device)!r} is not one that torch can use"
        )
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise ValueError(f"tuning needs compute capability 8.0 or later, and {device} has {major}.{minor}")
    return f"sm_{major}{minor}"


class _Tuner:
    def __init__(self, device: torch.device, deadline: float, path: Path, timer: trials.Timer) -> None:
        self.device, self.device_info = device, get_device_info(device)
        self.deadline, self.timer, self.report = deadline, timer, TuningReport(path)
        self.libraries = describe_run(device, "")["versions"]
        self.compilations: dict[tuple[LayerKey, Partition], Future[str | None]] = {}
        self.idle_compilers: SimpleQueue[Worker] = SimpleQueue()

    def list_candidates(self, problem: Problem) -> list[Partition]:
        return list_candidates(problem.layer, problem.batch_sizes[1], self.device_info.sm_count)

    def start_workers(self, stack: ExitStack, problems: Sequence[Problem], target: str) -> None:
        jobs = dict.fromkeys(
            (problem.layer, candidate) for problem in problems for candidate in self.list_candidates(problem)
        )
        # Cores stay free for the GPU worker and its autograd thread, whose timings include the host's time.
        compiler_count = max(1, min(len(os.sched_getaffinity(0)) - 2, MAX_COMPILER_COUNT, len(jobs)))
        executor = ThreadPoolExecutor(compiler_count)
        stack.callback(executor.shutdown, cancel_futures=True)  # after the workers, so no call is waited for
        environment = {"OMP_NUM_THREADS": "1", "FUSED_NTM_BACKEND": "auto"}
        self.gpu_worker = stack.enter_context(closing(Worker(environment)))
        for _ in range(compiler_count):
            compiler = Worker(environment | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""})
            self.idle_compilers.put(stack.enter_context(closing(compiler)))
        self.compilations = {job: executor.submit(self._compile_candidate, *job, target) for job in jobs}

    def _get_timeout(self) -> float:
        return min(CALL_TIMEOUT, max(0, self.deadline - time.monotonic()))

    def _call_gpu_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, or the text of its failure. Raises `TimeoutError` at the deadline."""
        try:
            return self.gpu_worker.call(function, *arguments, timeout=self._get_timeout())
        except WorkerError as error:
            if time.monotonic() >= self.deadline:
                raise TimeoutError from error
            if str(error).startswith(torch.OutOfMemoryError.__name__):  # not a defect of the candidate
                raise RuntimeError(
                    "the GPU ran out of memory; the sizes tuned before that are saved"
                ) from error
            return str(error)

    def _compile_candidate(self, layer: LayerKey, candidate: Partition, target: str) -> str | None:
        """The compiler's error, if any. If its process fails instead, the GPU worker compiles it."""
        compiler = self.idle_compilers.get()
        try:
            return compiler.call(
                trials.compile_candidate, layer, candidate, target, timeout=self._get_timeout()
            )
        except WorkerError:
            return None
        finally:
            self.idle_compilers.put(compiler)

    def evaluate_layer(self, problems: Sequence[Problem]) -> list[dict[Partition, tuple[float, float]]]:
        """Each problem's timings. A candidate that fails at one batch size is rejected for all."""
        timings: list[dict[Partition, tuple[float, float]]] = []
        rejected: set[Partition] = set()
        for problem in problems:
            timings.append({})
            for candidate in self.list_candidates(problem):
                if candidate in rejected:
                    continue
                outcome = self.compilations[problem.layer, candidate].result() or self._call_gpu_worker(
                    trials.evaluate_candidate, problem, candidate, self.device, self.timer
                )
                if isinstance(outcome, str):
                    rejected.add(candidate)
                    self.report.failures.append(f"{problem}, {candidate}: {outcome}")
                else:
                    timings[-1][candidate] = outcome
        return [{key: seconds[key] for key in seconds if key not in rejected} for seconds in timings]

    def save_best_entry(self, problem: Problem, timings: dict[Partition, tuple[float, float]]) -> None:
        forward, backward = [
            min(timings, key=lambda key: timings[key][index], default=None) for index in (0, 1)
        ]
        seconds: Any = timings and self._call_gpu_worker(
            trials.time_against_cudnn, problem, forward, backward, self.device, self.timer
        )
        if isinstance(seconds, str):
            self.report.failures.append(f"{problem}, against cuDNN: {seconds}")
            forward, backward, seconds = None, None, {}
        min_lengths = {
            mode: find_min_length(*seconds[mode]) if seconds else None for mode in tuning_table.MODES
        }
        entry, path = tuning_table.Entry(*problem, forward, backward, min_lengths), self.report.path
        with FileLock(path.with_suffix(".lock")):
            others = [old for old in tuning_table.read_table(path, self.device_info) if old[:4] != entry[:4]]
            tuning_table.write_table(
                path, self.device_info, self.libraries, sorted([entry, *others], key=_get_sort_key)
            )
        self.report.entries.append(entry)
        self.report.speedups.append({mode: cudnn[-1] / fused[-1] for mode, (fused, cudnn) in seconds.items()})


def _get_sort_key(entry: tuning_table.Entry) -> tuple[Any, ...]:
    """Entries for exact sizes come before the ranges that include them, since the first match is used."""
    is_range = [low < high for low, high in (entry.hidden_sizes, entry.batch_sizes)]
    return *is_range, *entry[:4]


def run_tuning(
    problems: Sequence[Problem],
    device: torch.device,
    deadline: float,
    directory: Path | None,
    timer: trials.Timer,
    progress: Callable[[int, int, str], None] | None,
) -> TuningReport:
    """Tune ``problems`` in order until ``time.monotonic()`` reaches ``deadline``."""
    target = _get_target(device)
    device = torch.empty(0, device=device).device  # with its index
    directory = directory or tuning_table.get_user_directory()
    directory.mkdir(parents=True, exist_ok=True)
    tuner = _Tuner(device, deadline, directory / tuning_table.get_file_name(get_device_info(device)), timer)
    with ExitStack() as stack, suppress(TimeoutError):
        tuner.start_workers(stack, problems, target)
        for _, group in groupby(problems, lambda problem: problem.layer):
            layer_problems = list(group)
            if progress:
                progress(len(tuner.report.entries), len(problems), str(layer_problems[0]))
            for problem, timings in zip(layer_problems, tuner.evaluate_layer(layer_problems)):
                tuner.save_best_entry(problem, timings)
    tuner.report.remaining = [str(problem) for problem in problems[len(tuner.report.entries) :]]
    return tuner.report
