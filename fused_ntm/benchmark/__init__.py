"""Benchmark cases, baselines, roofline bounds and results files. See docs/performance.md."""

from fused_ntm.benchmark.cases import list_all_cases
from fused_ntm.benchmark.cases.base import Case
from fused_ntm.benchmark.measurement import measure_case
from fused_ntm.benchmark.results import BenchmarkResult, Results, ScalarMetric
from fused_ntm.benchmark.runner import Sizes, survey
from fused_ntm.benchmark.tuning import TuningReport, tune

__all__ = [
    "BenchmarkResult",
    "Case",
    "Results",
    "ScalarMetric",
    "Sizes",
    "TuningReport",
    "list_all_cases",
    "measure_case",
    "survey",
    "tune",
]
