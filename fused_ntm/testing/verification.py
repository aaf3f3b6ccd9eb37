"""Checks the library's kernels against their references on this machine."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch

from fused_ntm import backends, functional
from fused_ntm.environment import Environment, describe
from fused_ntm.reference.dtypes import FLOAT_DTYPES
from fused_ntm.testing.op_check.checker import OpReport, check_op
from fused_ntm.testing.op_check.layers import LAYER_SAMPLES, run_layer, run_reference
from fused_ntm.testing.op_check.samples import SAMPLES
from fused_ntm.testing.timer import use_precision

OPS = (*SAMPLES, *LAYER_SAMPLES)
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}
_INTERPRETED_CASE = "irregular/contiguous"


class VerificationResult(NamedTuple):
    op: str
    backend: str
    device: str
    dtype: str
    report: OpReport

    def as_dict(self) -> dict[str, Any]:
        cases = self.report.cases
        worst = max(cases, key=lambda case: case.share)
        metrics = {"max_error": worst.max_error, "rms_error": worst.rms_error, "share_of_bound": worst.share}
        return {
            **dict(zip(self._fields, self[:-1])),
            "passed": self.report.passed,
            "cases": len(cases),
            "worst_case": {
                "sample": worst.sample,
                **{name: value if math.isfinite(value) else None for name, value in metrics.items()},
            },
            "skipped": {f"{case.sample}/{case.layout}": case.skipped for case in cases if case.skipped},
            "failures": [
                {"sample": case.sample, "problems": list(case.problems), "reproduce": case.reproduce}
                for case in self.report.failures
            ],
        }


@dataclass(frozen=True)
class Verification:
    results: tuple[VerificationResult, ...]
    not_run: tuple[str, ...]  # each skipped backend or check, with the reason
    environment: Environment

    @property
    def passed(self) -> bool:
        return bool(self.results) and all(result.report.passed for result in self.results)

    def __bool__(self) -> bool:
        return self.passed

    def as_dict(self) -> dict[str, Any]:
        """JSON-serializable data for a bug report."""
        devices = [device._asdict() for device in self.environment.devices]
        return {
            "passed": self.passed,
            "environment": {
                **self.environment._asdict(),
                "devices": devices,
                "cpu_capability": torch.backends.cpu.get_cpu_capability(),
                "cuda": torch.version.cuda or torch.version.hip,
                "matmul_precision": torch.backends.cuda.matmul.fp32_precision,
            },
            "not_run": list(self.not_run),
            "rows": [result.as_dict() for result in self.results],
        }


def check_builtin_op(op: str, **options: Any) -> OpReport:
    """`check_op` on one of `OPS`, with the requested backend."""
    if op in LAYER_SAMPLES:
        with use_precision(torch.backends.cudnn.rnn, False):  # the tolerances are those of IEEE float32
            return check_op(run_layer, reference=run_reference, samples=LAYER_SAMPLES[op], **options)
    return check_op(getattr(functional, op), op, **options)


def _list_targets(device: str | None) -> tuple[list[tuple[str, str]], list[str]]:
    """The (backend, device) pairs to check, and the reason why each other fused backend cannot run."""
    targets, not_run = [], []
    for backend, default_device in (
        ("cpu", "cpu"),
        ("triton", "cuda" if torch.cuda.is_available() else "cpu"),
    ):
        probe = torch.empty(0, device=device or default_device)
        try:
            if backends.resolve_backend(backend, probe) == backend:
                targets.append((backend, str(probe.device)))
        except RuntimeError as error:
            not_run.append(f"{backend}: {error}")
    return targets, not_run


def _select_names(parameter: str, selection: Any, valid_names: Iterable[str]) -> list[str]:
    names = {name.lower(): name for name in valid_names}
    items = [selection] if isinstance(selection, (str, torch.dtype)) else selection or names
    for name in (requested := [str(item).removeprefix("torch.") for item in items]):
        if name.lower() not in names:
            raise ValueError(f"{parameter} must be one of {', '.join(valid_names)}; got {name!r}")
    return list(dict.fromkeys(names[name.lower()] for name in requested))


def verify(
    ops: Iterable[str] | None = None,
    dtypes: Iterable[str | torch.dtype] | torch.dtype | None = None,
    *,
    device: str | None = None,
    progress: Callable[[int, int, str], None] | None = None,
) -> Verification:
    """Check every op and sequence kernel, on every fused backend that can run here.

    Args:
        ops: names from `OPS`; by default all
        dtypes: torch dtypes, or names such as "float32"; by default all four
        device: by default the CPU for the cpu backend, and CUDA for triton
        progress: called as ``progress(completed_count, total_count, name of the next check)``
    """
    names = _select_names("op", ops, OPS), _select_names("dtype", dtypes, DTYPES)
    targets, not_run = _list_targets(device)
    if ("triton", "cpu") in targets:
        not_run.append("triton: interpreted on the CPU, on one sample per op; nothing ran on a GPU")
    checks = list(product(targets, *names))
    results: list[VerificationResult] = []
    for (backend, target_device), op, dtype in checks:
        if progress:
            progress(len(results), len(checks), f"{op} on {backend} in {dtype}")
        only = _INTERPRETED_CASE if (backend, target_device) == ("triton", "cpu") else None
        with backends.use_backend(backend):
            report = check_builtin_op(op, device=target_device, dtypes=[DTYPES[dtype]], only=only)
        results.append(VerificationResult(op, backend, target_device, dtype, report))
    return Verification(tuple(results), tuple(not_run), describe())
