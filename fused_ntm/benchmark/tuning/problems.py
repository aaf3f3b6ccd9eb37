"""The ranges of sizes to tune, in order of priority."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, product
from numbers import Integral
from typing import Any, NamedTuple

import torch

from fused_ntm_kernels.gpu.rnn.config import CELL_NAMES, MAX_HIDDEN_SIZES, LayerKey

MAX_BATCH_SIZE = 1024  # the timed tensors of a larger batch take over 10 GB
# The upper ends of consecutive ranges. The hidden sizes of one range have equal tile sizes, and cuDNN
# changes its algorithm above 128 and above 192.
_HIDDEN_BOUNDS = (15, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
_BATCH_BOUNDS = (0, 4, 16, 32, 64, 128)
_HIDDEN_PRIORITY = (512, 256, 768, 128, 1024, 64, 384, 192, 32)
_PRECISION_PRIORITY = ("tf32", "bfloat16", "float16", "float32")


class Problem(NamedTuple):
    """The sizes of one table entry. The ranges are inclusive."""

    cell: str
    precision: str
    hidden_sizes: tuple[int, int]
    batch_sizes: tuple[int, int]

    @property
    def layer(self) -> LayerKey:
        return LayerKey(self.cell, self.precision, self.hidden_sizes[1])

    def __str__(self) -> str:
        return f"{self.cell} {self.precision}, hidden {self.hidden_sizes[1]}, batch {self.batch_sizes[1]}"


def _select_names(parameter: str, values: Any, choices: Sequence[str]) -> list[str]:
    if values is None:
        return list(choices)
    names = {name.lower(): name for name in choices}
    items = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    expanded = [name for item in items for name in (("tf32", item) if item is torch.float32 else (item,))]
    keys = [str(item).removeprefix("torch.").lower() for item in expanded]
    if not keys or not set(keys) <= set(names):
        raise ValueError(f"{parameter} must be some of {', '.join(choices)}; got {values!r}")
    return [names[key] for key in dict.fromkeys(keys)]


def _check_sizes(parameter: str, values: Any, limit: int) -> list[int]:
    sizes = list(values) if isinstance(values, Iterable) else [values]
    if not sizes or not all(isinstance(size, Integral) and 1 <= int(size) <= limit for size in sizes):
        raise ValueError(f"{parameter} must be integers from 1 to {limit}, got {values!r}")
    return list(dict.fromkeys(map(int, sizes)))


def _make_ranges(bounds: Sequence[int]) -> list[tuple[int, int]]:
    return [(low + 1, high) for low, high in pairwise(bounds)]


def list_problems(cells: Any, precisions: Any, hidden_sizes: Any, batch_sizes: Any) -> list[Problem]:
    """Every combination of the arguments, each of which is None for the default grid."""
    cells = _select_names("cells", cells, list(CELL_NAMES))
    precisions = _select_names("precisions", precisions, _PRECISION_PRIORITY)
    if hidden_sizes is None:
        hidden_ranges = sorted(
            _make_ranges(_HIDDEN_BOUNDS), key=lambda sizes: _HIDDEN_PRIORITY.index(sizes[1])
        )
    else:
        limit = max(MAX_HIDDEN_SIZES[precision] for precision in precisions)
        hidden_ranges = [(size, size) for size in _check_sizes("hidden_sizes", hidden_sizes, limit)]
    if batch_sizes is None:
        batch_ranges = _make_ranges(_BATCH_BOUNDS)
    else:  # two directions are looked up as twice the batch size
        sizes = _check_sizes("batch_sizes", batch_sizes, MAX_BATCH_SIZE)
        batch_ranges = [(size, size) for size in dict.fromkeys([*sizes, *[2 * size for size in sizes]])]
    problems = [
        Problem(cell, precision, hidden_range, batch_range)
        for hidden_range, precision, cell, batch_range in product(
            hidden_ranges, precisions, cells, batch_ranges
        )
        if hidden_range[1] <= MAX_HIDDEN_SIZES[precision]
    ]
    return sorted(problems, key=lambda problem: problem.precision == "float32")  # IEEE is not torch's default
