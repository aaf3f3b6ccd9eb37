"""Tuning the persistent LSTM and GRU kernels for one GPU model. See docs/tuning.md."""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fused_ntm import backends
from fused_ntm.nn.patch import suspend_patch

DEFAULT_SECONDS = 280.0


@dataclass
class TuningReport:
    path: Path  # of the tuning table
    entries: list[Any] = field(default_factory=list)  # the table entries that this run saved
    speedups: list[dict[str, float]] = field(default_factory=list)  # over cuDNN at T = 256, by entry and mode
    failures: list[str] = field(default_factory=list)  # each rejected candidate, with the reason
    remaining: list[str] = field(default_factory=list)  # the sizes that the time limit left untuned


def tune(
    *,
    cells: Iterable[str] | str | None = None,
    precisions: Iterable[str | torch.dtype] | str | torch.dtype | None = None,
    hidden_sizes: Iterable[int] | int | None = None,
    batch_sizes: Iterable[int] | int | None = None,
    device: str | torch.device = "cuda",
    seconds: float = DEFAULT_SECONDS,
    directory: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int, str], None] | None = None,
    timer: Callable[..., float] | None = None,
) -> TuningReport:
    """Verify and time the kernels' configurations on this GPU, and save the best in its tuning table.

    Args:
        cells: "LSTM", "GRU" or, by default, both
        precisions: some of "tf32" (float32 under torch's default flag), "float32" (IEEE), "float16" and
            "bfloat16"; by default all. ``torch.float32`` stands for both of its precisions.
        hidden_sizes, batch_sizes: by default, ranges that cover 16 to 1024 and 1 to 128
        device: a CUDA device
        seconds: the time limit. Sizes are tuned in order of priority, and saved one by one.
        directory: the table's output directory; by default, the one that `auto` reads
        progress: called as ``progress(completed_count, total_count, next_size_description)``
        timer: a picklable ``timer(call, measurement) -> seconds``, instead of the wall clock
    """
    deadline, device = time.monotonic() + seconds, torch.device(device)
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be above 0 and finite, got {seconds}")
    if not backends.HAS_TRITON:
        raise RuntimeError("tuning needs Triton, which is not installed")
    from fused_ntm.benchmark.tuning import problems, runner, trials  # these load Triton

    selected = problems.list_problems(cells, precisions, hidden_sizes, batch_sizes)
    path = None if directory is None else Path(directory)
    with suspend_patch():
        return runner.run_tuning(selected, device, deadline, path, timer or trials.measure_seconds, progress)
