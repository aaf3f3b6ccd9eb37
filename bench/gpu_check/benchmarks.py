"""The benchmark stage: compile in parallel into the disk caches, then time one case at a time."""

from dataclasses import replace
from typing import NamedTuple

from bench.baselines import get_third_party_baselines
from bench.gpu_check.workers import CRASHED, run_jobs
from fused_ntm.benchmark import Case, Results, measure_case, tables
from fused_ntm.benchmark.cases.base import COMPILE, REDUCE_OVERHEAD
from fused_ntm.benchmark.measurement import precompile
from fused_ntm.benchmark.results import FUSED

RESULTS_FILE, LOG_FILE = "bench.json", "bench.txt"
SECONDS_PER_CANDIDATE = 0.08
CASE_TIMEOUT = 40  # seconds
OUT_OF_TIME = "the time budget ended before it"
EXCLUDED = {REDUCE_OVERHEAD: "excluded: `compile` is captured in one CUDA graph instead"}


class CompileJob(NamedTuple):
    case: Case  # never graphed: both variants run the same kernels
    candidate: str

    @property
    def reads_tuning_table(self):
        return self.case.category == "rnn" and self.candidate == FUSED


def _compile_candidate(job):
    try:
        precompile(*job, get_third_party_baselines(job.case))
    except ImportError as error:  # a missing baseline, which needs no new worker
        print(f"{job.candidate} is not installed: {error}", flush=True)


def _measure_case(job):
    case, excluded = job
    baselines = get_third_party_baselines(case)
    return measure_case(case, seconds=SECONDS_PER_CANDIDATE, excluded=excluded, extra_baselines=baselines)


def list_compile_jobs(case):
    candidates = [*get_third_party_baselines(case), *[COMPILE] * (case.category != "rnn"), FUSED]
    return [CompileJob(replace(case, graphed=False), candidate) for candidate in candidates]


class BenchmarkRun:
    """Measures ``cases``, which are in order of priority, into ``output_directory``."""

    def __init__(self, cases, output_directory):
        self.cases = cases
        self.log_path, self.results_path = output_directory / LOG_FILE, output_directory / RESULTS_FILE
        self.pending_jobs = list(dict.fromkeys(job for case in cases for job in list_compile_jobs(case)))
        self.crashed_jobs = set()
        self.log_path.write_text("")

    def _write_log(self, text):
        with self.log_path.open("a", encoding="utf-8") as log:
            print(text, file=log)

    def compile_candidates(self, worker_count, deadline, *, is_tuned):
        """Runs the pending jobs. Those that read the tuning table wait for a call with ``is_tuned``."""
        jobs = [job for job in self.pending_jobs if is_tuned or not job.reads_tuning_table]
        for job, _, error, seconds in run_jobs(
            _compile_candidate, jobs, worker_count=worker_count, deadline=deadline, log_path=self.log_path
        ):
            self.pending_jobs.remove(job)
            if error and error.startswith(CRASHED) and job.candidate != FUSED:
                self.crashed_jobs.add(job)
            self._write_log(f"{seconds:5.1f} s  compile {job.case.name}, {job.candidate}: {error or 'done'}")

    def _get_excluded_baselines(self, case):
        """A baseline that crashed while compiling would also crash the measurement of the others."""
        crashed_jobs = self.crashed_jobs.intersection(list_compile_jobs(case))
        return EXCLUDED | {job.candidate: "it crashed its process" for job in crashed_jobs}

    def measure_cases(self, deadline, run):
        """Saves after every case, and returns the `Results`. ``run`` is the result of `describe_run`."""
        results = Results(unmeasured=dict.fromkeys((case.name for case in self.cases), OUT_OF_TIME))
        results.save(self.results_path)
        # A case that still has to compile would use the time budget of many others, so it runs last.
        uncompiled = {job.case for job in self.pending_jobs}
        cases = sorted(self.cases, key=lambda case: replace(case, graphed=False) in uncompiled)
        for (case, _), result, error, seconds in run_jobs(
            _measure_case,
            [(case, self._get_excluded_baselines(case)) for case in cases],
            worker_count=1,
            deadline=deadline,
            log_path=self.log_path,
            job_timeout=CASE_TIMEOUT,
        ):
            if error is None:
                results.add(result, run)
            else:
                results.unmeasured[case.name] = error
            results.save(self.results_path)
            self._write_log(f"{seconds:5.1f} s  measure {case.name}: {error or result.verdict}")
        self._write_log("\n" + tables.format_report(results, for_terminal=True))
        return results
