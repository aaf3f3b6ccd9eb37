"""Kernels that are correct in the interpreter and incorrect on a GPU."""

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.gpu.simulator.memory import SimulatorError


@triton.jit
def clamp_kernel(values):
    pointers = values + tl.arange(0, 128)
    tl.store(pointers, tl.maximum(tl.load(pointers), 0))


@triton.jit
def copy_kernel(values, LOAD: tl.constexpr, STORE: tl.constexpr):
    """Copies the first 128 values to the second, and then 128 from offset ``LOAD`` to offset ``STORE``."""
    pointers = values + tl.arange(0, 128)
    tl.store(pointers + 128, tl.load(pointers))
    tl.store(pointers + STORE, tl.load(pointers + LOAD))


@triton.jit
def aligned_kernel(values, start):
    pointers = values + tl.multiple_of(start + tl.arange(0, 512), 16)
    tl.store(pointers, 1)


def check_simulator_errors():
    values = torch.full((128,), torch.nan)
    clamp_kernel[(1,)](values)
    assert not values.isnan().any()
    for load_offset, store_offset, message in [
        (160, 512, "race: loads"),
        (512, 32, "race: stores"),
        (512, 1000, "bounds"),
    ]:
        with pytest.raises(SimulatorError, match=message):
            copy_kernel[(1,)](torch.arange(1024.0), load_offset, store_offset)
    with pytest.raises(SimulatorError, match="misaligned"):
        aligned_kernel[(1,)](torch.zeros(1024), 3)
