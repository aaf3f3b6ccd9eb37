"""The checks of `test_launch_cache.py`, which run in a process with the driver stub."""

import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton import knobs

from fused_ntm.testing.triton_tools import _triton
from fused_ntm_kernels.gpu.runtime import launch as launch_module
from fused_ntm_kernels.gpu.runtime.launch import launch_kernel
from tests.kernels.gpu.simulator.block import parse_ptx


class Pair(NamedTuple):
    first: object
    second: object


class TupleConfig(NamedTuple):
    block: int


@dataclasses.dataclass(frozen=True)
class DataclassConfig:
    block: int


@triton.jit(do_not_specialize=["length", "table"], do_not_specialize_on_alignment=["stride"])
def empty_kernel(out, value, length, table, stride, CONFIG: tl.constexpr, FLAG: tl.constexpr = 0):
    pass


BUFFER = torch.zeros(64)
DEFAULTS = {"out": BUFFER, "value": 3, "length": 3, "table": BUFFER, "stride": 3, "CONFIG": TupleConfig(8)}
VALUES = {
    "out": [BUFFER[1:], BUFFER[2:], BUFFER[4:], BUFFER.half(), torch.nn.Parameter(BUFFER)],
    "value": [
        *(0, 1, 2, 16, 4096, 4097, -1, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63),
        *(True, False, 1.0, 0.5, None, BUFFER, ()),
        *((BUFFER, 1), (BUFFER, 16), (BUFFER, 32), (BUFFER[1:], 16), (BUFFER, 16, 16)),
        *((None, (BUFFER, 5)), (None, (BUFFER, 7)), (None, (None, 5)), Pair(BUFFER[4:], 5)),
    ],
    "length": [1, 16, 2**31],
    "table": [BUFFER[1:], None],
    "stride": [1, 16],
    "CONFIG": [TupleConfig(8), TupleConfig(16), DataclassConfig(8), DataclassConfig(8), DataclassConfig(16)],
}
OPTIONS = [
    {"num_warps": 2},
    {"num_warps": 8},
    {"maxnreg": 64},
    {"launch_cooperative_grid": True},
    {"FLAG": 1},
]
DEFAULT_ARGUMENTS = tuple(DEFAULTS.values())
CALLS = [
    *[(tuple({**DEFAULTS, name: value}.values()), {}) for name, values in VALUES.items() for value in values],
    *[(DEFAULT_ARGUMENTS, options) for options in ({}, *OPTIONS)],
]


def count_triton_launches():
    return mock.patch.object(empty_kernel, "run", wraps=empty_kernel.run)


def record_launch(stub, launch_kernel, grid, arguments, options):
    """The launch as the driver receives it, with each parameter truncated to its declared size."""
    compiled = empty_kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
    declarations = [line for line in compiled.asm["ptx"].splitlines() if line.strip().startswith(".param")]
    assert len(declarations) == len(parse_ptx(compiled.asm["ptx"]).parameters)
    bit_counts = [int(line.split()[1][2:]) for line in declarations]
    recorded = stub.record_launch(partial(launch_kernel, grid, *arguments, **options), len(bit_counts))
    parameters = [value % 2**bit_count for value, bit_count in zip(recorded.parameters, bit_counts)]
    return recorded._replace(parameters=parameters)


def launch_with_triton(grid, *arguments, **options):
    empty_kernel[grid](*arguments, enable_fp_fusion=True, **options)


def check_specializations(stub):
    rng, functions = random.Random(0), set()
    for _ in range(3):
        for arguments, options in rng.sample(CALLS, len(CALLS)):
            call = tuple(rng.sample(range(1, 9), rng.randint(1, 3))), arguments, options
            expected = record_launch(stub, launch_with_triton, *call)
            assert record_launch(stub, partial(launch_kernel, empty_kernel), *call) == expected, call
            functions.add(expected.function)
    assert len(launch_module._launchers[empty_kernel.fn]) == len(functions) > 25
    with count_triton_launches() as triton_run:
        for arguments, options in CALLS:
            launch_kernel(empty_kernel, (1,), *arguments, **options)
    assert triton_run.call_count == 0


def check_hooks(stub):
    launch_kernel(empty_kernel, (1,), *DEFAULT_ARGUMENTS)
    for chain in (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook):
        chain.add(hook := mock.Mock())
        launch_kernel(empty_kernel, (1,), *DEFAULT_ARGUMENTS)
        chain.remove(hook)
        assert hook.call_args.args[0].get()["name"] == "empty_kernel"
    with mock.patch.object(empty_kernel, "pre_run_hooks", [hook := mock.Mock()]):
        launch_kernel(empty_kernel, (1,), *DEFAULT_ARGUMENTS)
    assert hook.call_count == 1
    with count_triton_launches() as triton_run:
        launch_kernel(empty_kernel, (1,), *DEFAULT_ARGUMENTS)
    assert triton_run.call_count == 0


def check_threads(stub):
    def launch_all(seed):
        for arguments, options in random.Random(seed).choices(CALLS[:8], k=500):
            launch_kernel(empty_kernel, (1,), *arguments, **options)

    launch_module._launchers.clear()
    count_before = stub.get_launch_count()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(launch_all, range(4)))
    assert stub.get_launch_count() == count_before + 2000


def check_device_change(stub):
    call = (1,), DEFAULT_ARGUMENTS, {}
    before = record_launch(stub, partial(launch_kernel, empty_kernel), *call)
    with mock.patch.object(triton.runtime.driver.active, "name", "another device"):
        after = record_launch(stub, partial(launch_kernel, empty_kernel), *call)
        assert after == record_launch(stub, launch_with_triton, *call)
    assert after.function != before.function


def check_unsupported_argument(stub):
    with count_triton_launches() as triton_run:
        for value in (1, 2, 1):
            launch_kernel(empty_kernel, (1,), BUFFER, tl.constexpr(value), *DEFAULT_ARGUMENTS[2:])
    assert triton_run.call_count == 3


def check_compile_report(stub):
    launch_module._launchers.clear()
    _triton.watch_compiler((records := []).append)
    for _ in range(2):
        launch_kernel(empty_kernel, (1,), *DEFAULT_ARGUMENTS, num_warps=1)
    assert len(records) == 2
