"""The order of the stages and their time budgets."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from bench.gpu_check.benchmarks import LOG_FILE, OUT_OF_TIME, BenchmarkRun

ROOT = Path(__file__).parents[2]
SUMMARY_FILE, TUNING_DIRECTORY = "summary.txt", "tuning"
MAX_WORKER_COUNT = 16  # each holds a CUDA context
KILL_DELAY = 8  # seconds from SIGINT, on which pytest and the tuner report what they have, to SIGKILL
TUNER_GRACE = 10  # seconds that the tuner gets beyond its time limit, for starting Python
TIMEOUT_STATUSES = (124, -9)  # of `timeout`
MAX_COMPILE_FRACTION = 0.25  # of the time left after tuning, the maximum fraction spent compiling

TESTS_ARGUMENTS = ["-m", "pytest", "tests", "-m", "gpu and not long", "--dist=worksteal", "-v", "--tb=short"]
TESTS_ARGUMENTS += ["--durations=20"]
TUNE_ARGUMENTS = ["-m", "fused_ntm", "tune", "--device", "cuda"]


@contextmanager
def _start_python(arguments, seconds, log_path):
    """Yields the process. `timeout` signals its whole process group, so no worker outlives it."""
    command = ["timeout", "-s", "INT", "-k", str(KILL_DELAY), f"{max(seconds, 1):.0f}", sys.executable, "-u"]
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            [*command, *arguments], cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


class GPUCheck:
    """One run. ``options`` are those of the command line, and ``start_time`` is a `time.monotonic` value."""

    def __init__(self, options, start_time):
        self.options, self.start_time, self.deadline = options, start_time, start_time + options.seconds
        self.worker_count = min(MAX_WORKER_COUNT, len(os.sched_getaffinity(0)))
        self.passed = True

    def report_status(self, message, passed=True):
        self.passed &= passed
        line = f"[{time.monotonic() - self.start_time:3.0f} s] {message}"
        print(line, flush=True)
        with (self.options.output_directory / SUMMARY_FILE).open("a", encoding="utf-8") as summary:
            print(line, file=summary)

    def _get_seconds_left(self):
        return self.deadline - time.monotonic()

    def _report_exit(self, stage, process, log_path):
        status = process.wait()
        outcome = "timed out" if status in TIMEOUT_STATUSES else f"failed with status {status}"
        self.report_status(f"{stage}: {outcome if status else 'passed'}; see {log_path.name}", status == 0)

    def _run_tests(self, benchmarks):
        """The benchmarks' baselines compile meanwhile: neither needs the GPU to itself."""
        seconds = min(self.options.test_seconds, self._get_seconds_left() - KILL_DELAY)
        log_path = self.options.output_directory / "tests.txt"
        arguments = [*TESTS_ARGUMENTS, "-n", str(max(1, self.worker_count * 3 // 4))]
        with _start_python(arguments, seconds, log_path) as process:
            if benchmarks:
                worker_count = max(1, self.worker_count // 2)
                benchmarks.compile_candidates(worker_count, time.monotonic() + seconds, is_tuned=False)
            self._report_exit("tests", process, log_path)
        lines = log_path.read_text(errors="replace").splitlines()
        for line in [*[line for line in lines if line.startswith(("FAILED ", "ERROR "))][:20], *lines[-1:]]:
            self.report_status(f"tests: {line.strip('= ')}")

    def _run_tuner(self, tuning_directory):
        seconds = int(min(self.options.tune_seconds, self._get_seconds_left() - TUNER_GRACE - KILL_DELAY))
        if seconds < 1:
            self.report_status(f"tune: {OUT_OF_TIME}", passed=False)
            return
        log_path = self.options.output_directory / "tune.txt"
        arguments = [*TUNE_ARGUMENTS, "--seconds", str(seconds), "--directory", str(tuning_directory)]
        with _start_python(arguments, seconds + TUNER_GRACE, log_path) as process:
            self._report_exit("tune", process, log_path)

    def _run_benchmarks(self, benchmarks, run):
        compile_deadline = time.monotonic() + MAX_COMPILE_FRACTION * self._get_seconds_left()
        benchmarks.compile_candidates(self.worker_count, compile_deadline, is_tuned=True)
        self.report_status(
            f"bench: compilation has ended, with {len(benchmarks.pending_jobs)} jobs unfinished"
        )
        results = benchmarks.measure_cases(self.deadline, run)
        failures = {name: reason for name, reason in results.unmeasured.items() if reason != OUT_OF_TIME}
        for name, reason in failures.items():
            self.report_status(f"bench: {name} failed: {reason}", passed=False)
        self.report_status(
            f"bench: {len(results.cases)} measured, {len(failures)} failed, "
            f"{len(results.unmeasured) - len(failures)} dropped for lack of time; see {LOG_FILE}",
            passed=bool(results.cases),
        )

    def run_stages(self, cases, run):
        """Runs every selected stage, whichever fails. ``run`` is the result of `describe_run`."""
        stages, output_directory = self.options.stages, self.options.output_directory
        benchmarks = BenchmarkRun(cases, output_directory) if "bench" in stages else None
        if "tests" in stages:
            self._run_tests(benchmarks)
        if "tune" in stages:
            self._run_tuner(output_directory / TUNING_DIRECTORY)
        if benchmarks:
            os.environ["FUSED_NTM_TUNING_DIR"] = str(output_directory / TUNING_DIRECTORY)
            self._run_benchmarks(benchmarks, run)
