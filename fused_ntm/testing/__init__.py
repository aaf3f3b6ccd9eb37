"""Correctness checks and a timer, for this library's kernels and for users'. See docs/testing.md."""

from fused_ntm.testing.op_check.checker import Case, OpReport, check_op
from fused_ntm.testing.op_check.samples import SAMPLES, Sample
from fused_ntm.testing.timer import benchmark
from fused_ntm.testing.triton_tools.compiler import CompiledKernel, CompileReport, compile_report
from fused_ntm.testing.triton_tools.sanitizer import Finding, SanitizerReport, prepare_interpreter, sanitize
from fused_ntm.testing.verification import Verification, verify

__all__ = [
    "SAMPLES",
    "Case",
    "CompileReport",
    "CompiledKernel",
    "Finding",
    "OpReport",
    "Sample",
    "SanitizerReport",
    "Verification",
    "benchmark",
    "check_op",
    "compile_report",
    "prepare_interpreter",
    "sanitize",
    "verify",
]
