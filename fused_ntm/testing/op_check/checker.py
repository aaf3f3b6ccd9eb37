"""Compares an op's values and gradients with its reference's, over shapes, dtypes, strides and values."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

import fused_ntm.reference
from fused_ntm import backends
from fused_ntm.reference.dtypes import FLOAT_DTYPES
from fused_ntm.testing.op_check.case_runner import CaseRunner
from fused_ntm.testing.op_check.layouts import LAYOUTS
from fused_ntm.testing.op_check.samples import SAMPLES, Sample
from fused_ntm.testing.op_check.tolerance import Error
from fused_ntm.testing.triton_tools.sanitizer import (
    is_interpreter_enabled,
    iterate_configs,
    prepare_interpreter,
)

Samples = Iterable[Sample | Sequence[Any]]
_MAX_PRINTED_FAILURES = 5  # failures in a printed report


@dataclass(frozen=True)
class Case:
    """One sample in one dtype and layout."""

    sample: str
    layout: str
    dtype: torch.dtype
    reproduce: str  # a line of Python that runs this case alone
    errors: tuple[Error, ...] = ()  # of each output and gradient
    problems: tuple[str, ...] = ()
    skipped: str | None = None  # the reason

    @property
    def status(self) -> str:
        return "skipped" if self.skipped is not None else "failed" if self.problems else "passed"

    @property
    def max_error(self) -> float:
        return max((error.largest for error in self.errors), default=0.0)

    @property
    def rms_error(self) -> float:
        return max((error.rms for error in self.errors), default=0.0)

    @property
    def share(self) -> float:
        """The largest ratio of an error to its bound. The case fails above 1."""
        return max((error.share for error in self.errors), default=0.0)

    def __str__(self) -> str:
        title = f"{self.sample}, {self.layout}, {str(self.dtype).removeprefix('torch.')}: {self.status}"
        if self.problems:
            return "\n  ".join([title, *self.problems, self.reproduce])
        return f"{title}, {self.skipped or f'largest error {self.max_error:.1e}, RMS {self.rms_error:.1e}'}"


@dataclass(frozen=True)
class OpReport:
    cases: tuple[Case, ...]

    @property
    def failures(self) -> tuple[Case, ...]:
        return tuple(case for case in self.cases if case.status == "failed")

    @property
    def skipped(self) -> int:
        return sum(case.status == "skipped" for case in self.cases)

    @property
    def passed(self) -> bool:
        """Whether at least one case ran and none failed."""
        return self.skipped < len(self.cases) and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        failed_count = len(self.failures)
        lines = [*map(str, self.failures[:_MAX_PRINTED_FAILURES])]
        if failed_count > _MAX_PRINTED_FAILURES:
            lines.append(f"... and {failed_count - _MAX_PRINTED_FAILURES} more in `failures`")
        passed_count = len(self.cases) - failed_count - self.skipped
        return "\n".join([*lines, f"{passed_count} passed, {failed_count} failed, {self.skipped} skipped"])


@torch.inference_mode(False)  # in inference mode, there would be no gradients to compare
def check_op(
    candidate: Callable[..., Any],
    op: str | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    samples: Callable[[], Samples] | Samples | None = None,
    device: str | torch.device | None = None,
    dtypes: Iterable[torch.dtype] | None = None,
    gradients: bool = True,
    strided: bool = True,
    seed: int = 0,
    only: str | None = None,
) -> OpReport:
    """Check a function against a reference in float64.

    Each case compares every output and gradient, and checks that the inputs are unchanged and that a
    second run is bitwise equal. A candidate that raises ``NotImplementedError`` skips the case.

    Args:
        candidate: the function to check
        op: the name of one of `fused_ntm.functional`, whose reference and samples are then the defaults
        reference: the same function in plain PyTorch; it must also accept float64
        samples: tuples of arguments or `Sample` objects, or a function of no arguments that makes them,
            which is called with torch's CPU generator seeded
        device: by default CUDA if there is one, else the CPU
        dtypes: by default float32, float64, bfloat16 and float16
        gradients: also check the gradient of every float argument
        strided: also pass transposed and sliced tensors
        seed: for the samples and the output gradients
        only: one sample's name, or ``"name/layout"``
    """
    if not callable(candidate):
        raise TypeError(f"candidate must be callable, got {type(candidate).__name__}")
    if op is not None and op not in SAMPLES:
        raise ValueError(f"op must be one of {', '.join(SAMPLES)}, got {op!r}")
    if op is None and (reference is None or samples is None):
        raise ValueError("op is None, so both reference and samples are required")
    dtypes = FLOAT_DTYPES if dtypes is None else [dtypes] if isinstance(dtypes, torch.dtype) else list(dtypes)
    if any(dtype not in FLOAT_DTYPES for dtype in dtypes):
        raise TypeError(f"dtypes must be among {', '.join(map(str, FLOAT_DTYPES))}, got {dtypes}")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    options = f"device={str(device)!r}, gradients={gradients}, seed={seed}"
    call = _format_call_source(
        {"candidate": candidate, "reference": reference, "samples": samples}, op, options
    )
    reference = reference or getattr(fused_ntm.reference, str(op))
    selected = [
        (sample, layout)
        for sample in make_samples(SAMPLES[str(op)] if samples is None else samples, seed)
        for layout in (LAYOUTS if strided and sample.strided else LAYOUTS[:1])
        if only in (None, sample.name, f"{sample.name}/{layout}")
    ]
    if only is not None and not selected:
        raise ValueError(f'only must be the name of a sample, or "name/layout"; got {only!r}')

    prepare_interpreter()
    cases = []
    for dtype, (sample, layout) in product(dtypes, selected):
        case_id = f"{sample.name}/{layout}"
        make_case = partial(Case, sample.name, layout, dtype, f"{call}, dtypes=[{dtype}], only={case_id!r}))")
        runner = None
        try:
            runner = CaseRunner(reference, sample, dtype, device, layout, gradients, seed)
            errors, problems = _check_each_config(runner, candidate)
            cases.append(make_case(tuple(errors), tuple(problems)))
        except NotImplementedError as error:
            cases.append(make_case(skipped=str(error) or "not implemented"))
        except Exception as error:
            if runner is None:  # the reference raised
                error.add_note(f"raised by the reference on sample {sample.name!r} in {dtype}")
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            cases.append(make_case(problems=(f"raised {type(error).__name__}: {error} ({location})",)))
    return OpReport(tuple(cases))


def _check_each_config(runner: CaseRunner, candidate: Callable[..., Any]) -> tuple[list[Error], list[str]]:
    """The errors of the worst configuration of the candidate's autotuned kernels, and the problems of all."""
    errors_by_config, all_problems = [], []
    with closing(iterate_configs()) as iterations:
        for configs in iterations:
            errors, problems = runner.check_candidate(candidate)
            errors_by_config.append(errors)
            all_problems += [f"{problem}, with {configs}" if configs else problem for problem in problems]
    worst = max(errors_by_config, key=lambda errors: max((error.share for error in errors), default=0))
    return worst, all_problems


def make_samples(samples: Callable[[], Samples] | Samples, seed: int = 0) -> list[Sample]:
    """The samples that `check_op` would run. The caller's RNG state is preserved."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        items = list(samples() if callable(samples) else samples)
    for index, item in enumerate(items):
        if not isinstance(item, (Sample, tuple, list)):
            raise TypeError(
                "samples must be a list of argument tuples, such as [(x, y)], or of Sample objects; "
                f"got {type(item).__name__} at index {index}"
            )
    return [
        item if isinstance(item, Sample) else Sample(f"sample {index}", tuple(item))
        for index, item in enumerate(items)
    ]


def _format_call_source(arguments: dict[str, Any], op: str | None, options: str) -> str:
    """The source of a `check_op` call and its imports, left open for ``dtypes`` and ``only``.

    An argument that cannot be imported, such as a lambda or a list, appears as its parameter's name.
    """
    modules, sources = {"torch", "fused_ntm"}, []
    for parameter, value in arguments.items():
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
        if module and getattr(sys.modules.get(module), name, None) is value:
            modules.add(module)
            source = f"{module}.{name}"
        else:
            source = parameter
        if parameter == "candidate":
            sources += [source] if op is None else [source, repr(op)]
        elif value is not None:
            sources.append(f"{parameter}={source}")
    function = "fused_ntm.testing.check_op"
    if backends.requested_backend != "auto":
        function = f"fused_ntm.use_backend({backends.requested_backend!r})({function})"
    interpreter_setup = "import os; os.environ['TRITON_INTERPRET'] = '1'; " * is_interpreter_enabled()
    imports = f"{interpreter_setup}import {', '.join(sorted(modules))}"
    return f"{imports}; print({function}({', '.join(sources)}, {options}"
