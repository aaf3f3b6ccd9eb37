"""Index tables that the host computes from sequence lengths and a device reads."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

CACHE_SIZE = 16  # forward and backward of every layer in a training step share three entries at most
_ALIGNMENT = 2  # int64 elements; Triton recompiles for a pointer that is not a multiple of 16 bytes


def get_device_tables(
    compute_tables: Callable[..., Sequence[np.ndarray]], device: torch.device, *arguments: Hashable
) -> tuple[Tensor, ...]:
    """The int64 arrays of ``compute_tables(*arguments)`` on ``device``. Callers must not modify them.

    A CUDA graph must not read a cached table, which is freed when it is evicted. It gets a copy node
    instead, whose pinned source torch's host allocator keeps for as long as the graph exists.
    """
    stream = None
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            return _copy_tables(compute_tables(*arguments), device, pin_memory=True)
        stream = torch.accelerator.current_stream(device.index)
    return _get_cached_tables(compute_tables, device, stream, arguments)


@lru_cache(maxsize=CACHE_SIZE)
def _get_cached_tables(
    compute_tables: Callable[..., Sequence[np.ndarray]],
    device: torch.device,
    stream: torch.Stream | None,  # only the stream that copied the tables is ordered after that copy
    arguments: tuple[Hashable, ...],
) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):  # a later call may save a table for backward
        return _copy_tables(compute_tables(*arguments), device, pin_memory=False)


def _copy_tables(tables: Sequence[np.ndarray], device: torch.device, pin_memory: bool) -> tuple[Tensor, ...]:
    """All tables in one host-to-device copy."""
    *offsets, element_count = accumulate(
        (len(table) + -len(table) % _ALIGNMENT for table in tables), initial=0
    )
    source = torch.zeros(element_count, dtype=torch.int64, device="cpu", pin_memory=pin_memory)
    elements = source.numpy()
    for offset, table in zip(offsets, tables):
        elements[offset : offset + len(table)] = table
    copy = source.to(device, non_blocking=True)
    return tuple([copy[offset : offset + len(table)] for offset, table in zip(offsets, tables)])
