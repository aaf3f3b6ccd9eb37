"""Benchmarks at user-specified sizes: the implementation of ``fused-ntm bench``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from fused_ntm.benchmark.cases import list_variants
from fused_ntm.benchmark.cases.base import COMPILE, EAGER, REDUCE_OVERHEAD, Case
from fused_ntm.benchmark.cases.ntm import NTMCase
from fused_ntm.benchmark.cases.ops import FORMULAS, CellCase, MemoryOpCase
from fused_ntm.benchmark.cases.rnn import RNNCase
from fused_ntm.benchmark.measurement import measure_case
from fused_ntm.benchmark.results import Results, describe_run
from fused_ntm.reference.dtypes import FLOAT_DTYPES
from fused_ntm.reference.validation import check_sizes
from fused_ntm_kernels.interface import CHECKPOINT_INTERVAL

_MEMORY_SIZES = ("batch", "memory_size", "heads")
_CELL_SIZES = ("batch", "input_size", "hidden_size")
_LAYER_SIZES = (*_CELL_SIZES, "length", "layers")
# Each layer or op that can be timed, with the fields of `Sizes` that apply to it.
SUBJECTS = {
    **dict.fromkeys(("NTM", "NTMCell"), (*_LAYER_SIZES, *_MEMORY_SIZES, "controller")),
    **dict.fromkeys(("LSTM", "GRU"), _LAYER_SIZES),
    **dict.fromkeys(FORMULAS, _MEMORY_SIZES),
    **dict.fromkeys(("lstm_cell", "gru_cell"), _CELL_SIZES),
}
DEFAULT_SUBJECTS = ("NTM", "LSTM", "GRU")
MAX_MULTIPLY_ADDS = 10**13
MAX_BYTES = 8 * 10**9


@dataclass(frozen=True)
class Sizes:
    """The defaults are the paper's copy NTM."""

    batch: int = 32
    length: int = 41
    input_size: int = 10
    hidden_size: int = 100
    layers: int = 1
    memory_size: tuple[int, int] = (128, 20)
    heads: int = 1  # an NTM has this many read heads and this many write heads
    controller: str = "lstm"

    def __post_init__(self) -> None:
        for field in fields(self)[:-1]:
            value = getattr(self, field.name)
            if min(value if isinstance(value, tuple) else (value,)) < 1:
                raise ValueError(f"{field.name} must be at least 1, got {value}")
        if self.controller not in ("lstm", "feedforward"):
            raise ValueError(f"controller must be lstm or feedforward, got {self.controller!r}")
        check_sizes(dict(zip("NMHL", (*self.memory_size, self.heads, self.layers))))


def _make_case(subject: str, sizes: Sizes) -> Case:
    if subject in FORMULAS:
        return MemoryOpCase(subject, sizes.batch, sizes.memory_size, sizes.heads)
    if subject.endswith("_cell"):
        return CellCase(subject, sizes.batch, sizes.input_size, sizes.hidden_size)
    if subject in ("LSTM", "GRU"):
        return RNNCase(subject, sizes.length, sizes.batch, sizes.input_size, sizes.hidden_size, sizes.layers)
    options = (
        ("controller", sizes.controller),
        ("hidden_size", sizes.hidden_size),
        ("num_layers", sizes.layers),
        ("read_heads", sizes.heads),
        ("write_heads", sizes.heads),
    )
    name = f"ntm_{sizes.controller}-I{sizes.input_size}-U{sizes.hidden_size}-L{sizes.layers}-H{sizes.heads}"
    call = "cell" if subject == "NTMCell" else "forward"
    return NTMCase(name, sizes.batch, sizes.length, sizes.memory_size, call, sizes.input_size, options)


def _estimate_bytes(subject: str, sizes: Sizes, dtype: torch.dtype) -> tuple[int, int]:
    """The approximate memory of a training call: with the fused kernels, and in eager PyTorch."""
    size_names, memory_elements = SUBJECTS[subject], sizes.memory_size[0] * sizes.memory_size[1]
    num_tokens, num_layers = (
        (sizes.batch * sizes.length, sizes.layers) if "length" in size_names else (sizes.batch, 1)
    )
    fan_in = sizes.hidden_size + sizes.input_size
    controller_elements = 12 * num_layers * fan_in * (num_tokens + sizes.hidden_size)
    fused_elements = eager_elements = controller_elements if "hidden_size" in size_names else 0
    if "memory_size" in size_names:
        fused_elements += memory_elements * (4 * sizes.batch + num_tokens // CHECKPOINT_INTERVAL)
        fused_elements += 2 * num_tokens * sizes.heads * sizes.memory_size[0]
        eager_elements += memory_elements * num_tokens * (4 + 2 * sizes.heads)
    return fused_elements * max(4, dtype.itemsize), eager_elements * dtype.itemsize


def survey(
    subjects: Sequence[str] = DEFAULT_SUBJECTS,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    compile: bool = True,
    seconds: float = 0.5,
    progress: Callable[[int, int, str], None] | None = None,
    **sizes: Any,
) -> Results:
    """Times layers and ops against their PyTorch baselines, in inference and in training.

    Args:
        subjects: the layers and ops to time, from `SUBJECTS`, case-insensitive
        device: a CPU, on which torch's current thread count applies, or a CUDA device
        dtype: a floating-point dtype
        compile: whether to include the `torch.compile` baselines
        seconds: the time spent on each candidate of a case
        progress: called as ``progress(completed_count, total_count, next_case_name)``
        sizes: fields of `Sizes`
    """
    device, canonical_names = torch.device(device), {name.lower(): name for name in SUBJECTS}
    if unknown := [name for name in subjects if name.lower() not in canonical_names]:
        raise ValueError(f"unknown layer or op {unknown[0]!r}; expected one of {', '.join(SUBJECTS)}")
    subjects = list(dict.fromkeys(canonical_names[name.lower()] for name in subjects))
    if unused := [name for name in sizes if not any(name in SUBJECTS[subject] for subject in subjects)]:
        raise ValueError(f"{unused[0]} does not apply to {', '.join(subjects)}")
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be float32, float64, bfloat16 or float16, got {dtype}")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, got {device}")

    all_sizes, thread_count = Sizes(**sizes), torch.get_num_threads() if device.type == "cpu" else 1
    jobs = []
    for subject in subjects:
        case = replace(_make_case(subject, all_sizes), dtype=dtype, thread_count=thread_count)
        fused_bytes, eager_bytes = _estimate_bytes(subject, all_sizes, dtype)
        if fused_bytes > MAX_BYTES or case.count_multiply_adds() > MAX_MULTIPLY_ADDS:
            raise ValueError(
                f"{subject} is too large to time: a call needs about {fused_bytes / 1e9:.3g} GB and "
                f"{case.count_multiply_adds():.1e} multiply-adds; the limits are {MAX_BYTES / 1e9:g} GB "
                f"and {MAX_MULTIPLY_ADDS:.0e}"
            )
        excluded = dict.fromkeys(() if compile else (COMPILE, REDUCE_OVERHEAD), "compilation is disabled")
        if eager_bytes > MAX_BYTES:
            reason = f"it would allocate over {MAX_BYTES / 1e9:g} GB"
            excluded = dict.fromkeys((EAGER, COMPILE, REDUCE_OVERHEAD), reason)
        jobs += [(variant, excluded) for variant in list_variants([case], str(device))]

    results, run = Results(), describe_run(device, "fused-ntm bench")
    for index, (case, excluded) in enumerate(jobs):
        if progress:
            progress(index, len(jobs), case.name)
        results.add(measure_case(case, seconds=seconds, excluded=excluded, profile=True), run)
    return results
