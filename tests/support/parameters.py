"""Choosing the parameters of tests: sampled grids, and what is too slow for Triton's interpreter."""

import random

import pytest

from tests.conftest import CPU, TRITON

# For tests of host logic that the CPU backend shares. On a GPU they are not `long`.
long_if_interpreted = pytest.mark.parametrize(
    "backend",
    [CPU, pytest.param(*TRITON.values, id="triton", marks=TRITON.marks or pytest.mark.long)],
    indirect=True,
)
# Too slow for `make test`, but still part of `make gpu-check`.
long_without_gpu = (lambda test: test) if TRITON.marks else pytest.mark.long


def skip_if_interpreted(backend):
    if backend.interpreted:
        pytest.skip("too large to interpret")


def sample_parameter_grid(count, seed, **axes):
    """``count`` choices of a value for each axis. Every value of an axis occurs before any repeats."""
    generator = random.Random(seed)
    columns = {
        name: [value for _ in range(count) for value in generator.sample(values, len(values))]
        for name, values in axes.items()
    }
    return [{name: column[index] for name, column in columns.items()} for index in range(count)]
