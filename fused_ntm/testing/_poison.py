"""Fills what ``torch.empty`` returns with a bit pattern that no computation produces."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from fused_ntm import _torch

FLOAT_BYTE = 0xFF  # a NaN in every float dtype, with a payload that arithmetic never generates
INTEGER_BYTE = 0xA5
MAX_POISONED_BYTES = 1 << 28  # a larger tensor usually backs a sparse strided view, and stays unmapped

_ALLOCATORS = (
    (_torch, "empty_strided_cpu"),
    (_torch, "empty_strided_cuda"),
    (torch, "empty"),
    (torch, "empty_like"),
    (torch, "empty_strided"),
    (Tensor, "new_empty"),
    (Tensor, "new_empty_strided"),
)


def _wrap_allocator(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(allocate)
    def allocate_poisoned(*arguments: Any, **options: Any) -> Tensor:
        tensor = allocate(*arguments, **options)
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta:
            storage: Any = tensor.untyped_storage()
            if 0 < storage.nbytes() <= MAX_POISONED_BYTES:
                storage.fill_(FLOAT_BYTE if tensor.is_floating_point() else INTEGER_BYTE)
                vars(storage)["poisoned"] = True
        return tensor

    return allocate_poisoned


@contextmanager
def poison_allocations() -> Iterator[None]:
    # A dispatch mode would miss the allocations inside a registered op, where modes are disabled.
    with ExitStack() as patches:
        for owner, name in _ALLOCATORS:
            patches.enter_context(mock.patch.object(owner, name, _wrap_allocator(getattr(owner, name))))
        yield


def was_poisoned(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "poisoned")


def view_as_bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def is_poison(values: np.ndarray, is_float: bool) -> np.ndarray:
    all_bits = (1 << 8 * values.itemsize) - 1
    if is_float:  # ignores the sign bit, which negation flips
        return view_as_bits(values) & (all_bits >> 1) == all_bits >> 1
    return view_as_bits(values) == all_bits // 0xFF * INTEGER_BYTE


def poison_values(values: np.ndarray, mask: np.ndarray) -> None:
    """Set the float ``values[mask]`` to the poison pattern, in place."""
    view_as_bits(values)[mask] = np.iinfo(view_as_bits(values).dtype).max


def count_poison(tensor: Tensor) -> int:
    if tensor.is_complex() or not (tensor.is_floating_point() or was_poisoned(tensor)):
        return 0
    integer_dtype = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return int(is_poison(tensor.detach().view(integer_dtype).cpu().numpy(), tensor.is_floating_point()).sum())


def run_alternatives(runs: Sequence[Callable[[], None]], tensors: Sequence[Tensor]) -> None:
    """Start each run from the same ``tensors``, and keep the result with the most unwritten elements."""
    storages = [x.untyped_storage() for x in tensors if x.untyped_storage().nbytes() <= MAX_POISONED_BYTES]

    def save_storages() -> list[tuple[Any, dict[str, Any]]]:
        return [(storage.clone(), copy.deepcopy(vars(storage))) for storage in storages]

    def restore_storages(saved: list[tuple[Any, dict[str, Any]]]) -> None:
        for storage, (data, attributes) in zip(storages, saved):
            storage.copy_(data)
            vars(storage).clear()
            vars(storage).update(copy.deepcopy(attributes))

    def try_run(run: Callable[[], None]) -> tuple[int, list[tuple[Any, dict[str, Any]]]]:
        restore_storages(initial_contents)
        run()
        return sum(map(count_poison, tensors)), save_storages()

    initial_contents = save_storages()
    restore_storages(max(map(try_run, runs), key=lambda pair: pair[0])[1])
