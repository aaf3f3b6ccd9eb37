"""The functions that run in a subprocess, on a mutated copy of the kernels.

The library is imported inside the functions, after the copy has been added to `sys.path`.
"""

import os
import sys
from functools import partial

import torch

from tests.mutation.registry import ValueCheck


def find_problems(device, op, only, dtype, gradients):
    """The problems that `check_op` reports."""
    from fused_ntm.testing.verification import DTYPES, check_builtin_op

    report = check_builtin_op(op, device=device, dtypes=[DTYPES[dtype]], gradients=gradients, only=only)
    return [problem for case in report.cases for problem in case.problems]


def check_values(package_directory, backend, *check):
    os.environ |= {
        "TRITON_INTERPRET": "1",
        "NUMBA_CACHE_DIR": package_directory,
        "FUSED_NTM_BACKEND": backend,
    }
    sys.path.insert(0, package_directory)
    import fused_ntm_kernels

    assert fused_ntm_kernels.__file__.startswith(package_directory)
    return find_problems("cpu", *check)


def check_bounds(package_directory, op):
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    return check_values(package_directory, "cpu", *ValueCheck(op))


def run_first_sample(op):
    """Forward and backward on the Triton kernels, in float32."""
    from fused_ntm import functional, testing, use_backend
    from fused_ntm.testing.op_check.layers import LAYER_SAMPLES, run_layer
    from fused_ntm.testing.timer import use_precision
    from tests.support.comparison import run_forward_backward
    from tests.support.op_cases import make_leaves

    sample = next({**testing.SAMPLES, **LAYER_SAMPLES}[op]())
    function = run_layer if op in LAYER_SAMPLES else getattr(functional, op)
    with use_backend("triton"), use_precision(torch.backends.cudnn.rnn, False):
        return run_forward_backward(
            lambda args: function(*args, **sample.kwargs), make_leaves(sample.args, "cpu")
        )


run_address, run_read, run_write, run_ntm, run_gru = (
    partial(run_first_sample, op) for op in ("address", "read", "write", "NTM", "GRU")
)


def run_large_offsets():
    from fused_ntm import functional, use_backend

    memory = torch.empty(2**31 + 2, dtype=torch.float16).as_strided((1, 3, 2), (0, 2**30, 1)).fill_(1)
    with use_backend("triton"):
        return functional.read(memory, torch.ones(1, 3, dtype=torch.float16))


def run_all():
    return [run() for run in (run_address, run_read, run_write, run_ntm, run_gru, run_large_offsets)]


def run_address_and_gru():
    return run_address(), run_gru()
