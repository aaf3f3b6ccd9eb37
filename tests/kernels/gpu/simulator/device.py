"""A simulated NVIDIA GPU for CPU tensors.

A launch takes the real path: Triton's compiler, the launch cache, and Triton's C launcher, which calls a
stub of the CUDA driver. The PTX then runs thread by thread, with the arguments that the stub received.
"""

import itertools
import os
from collections import Counter, deque
from functools import partial
from unittest import mock

import numpy as np
import torch

from fused_ntm.testing import _poison, _subprocess
from tests.kernels.gpu.simulator.block import Block, parse_ptx
from tests.kernels.gpu.simulator.driver_stub import install_driver_stub
from tests.kernels.gpu.simulator.memory import Memory


def simulate_launches(entry, target="sm_90"):
    """Call ``"module:function"`` in a subprocess. Returns each kernel's launch count."""
    return _subprocess.call_in_subprocess(
        _simulate_in_process, entry, target, environment={"TRITON_INTERPRET": "0"}
    )


def _simulate_in_process(entry, target):
    with install_driver_stub(target) as stub, _poison.poison_allocations(), np.errstate(all="ignore"):
        launches = _install_simulator(stub)
        _subprocess.resolve_entry(entry)()
    return launches


def _install_simulator(stub):
    import triton

    from fused_ntm.testing.triton_tools import _triton
    from fused_ntm_kernels.gpu.runtime import launch as launch_module
    from fused_ntm_kernels.gpu.runtime.launch import launch_and_cache, launch_cached

    launches, triton_run = Counter(), triton.JITFunction.run

    def run_ptx(kernel, grid, arguments, options, launch_kernel):
        compiled = triton_run(kernel, *arguments, grid=grid, warmup=True, **options)
        ptx = compiled.asm["ptx"]
        recorded = stub.record_launch(launch_kernel, len(parse_ptx(ptx).parameters))
        assert recorded.function == compiled.function, "Triton selects another specialization"
        *grid_size, thread_count, _, _, shared_bytes = recorded.configuration
        tensors = _triton.list_kernel_tensors(kernel.arg_names, arguments, options)
        launch_sizes = grid_size, thread_count, shared_bytes
        queue = deque(
            Block(ptx, recorded.parameters, _list_buffers(tensors), program, *launch_sizes).run()
            for program in itertools.product(*map(range, grid_size))
        )
        while queue:  # a program that waits for another is requeued
            running = queue.popleft()
            if next(running, "finished") != "finished":
                queue.append(running)
        launches[kernel.__name__] += 1

    def simulate_triton_launch(kernel, *arguments, grid, warmup, **options):
        launch_kernel = partial(triton_run, kernel, *arguments, grid=grid, warmup=False, **options)
        run_ptx(kernel, grid, arguments, options, launch_kernel)

    def simulate_cached_launch(kernel, grid, arguments, options):
        """The stub runs nothing, so a first launch may fill the cache for the one that is simulated."""
        call = kernel, grid, arguments, options
        # Only the GEMM kernel has `wgmma`, which is not simulated. This compiles it to `mma.sync` instead.
        environment = {"DISABLE_MMA_V3": "1"} if kernel.__name__ == "rnn_matmul_kernel" else {}
        if not launch_cached(*call):
            with (
                mock.patch.object(triton.JITFunction, "run", triton_run),
                mock.patch.dict(os.environ, environment),
            ):
                launch_and_cache(*call)
        run_ptx(kernel, grid, arguments, {"enable_fp_fusion": True, **options}, partial(launch_cached, *call))
        return True

    triton.JITFunction.run, launch_module.launch_cached = simulate_triton_launch, simulate_cached_launch
    return launches


def _list_buffers(tensors):
    """One `Memory` for each distinct storage."""
    buffers = {}
    for name, tensor in tensors:
        storage = tensor.untyped_storage()
        elements = torch.tensor([], dtype=torch.uint8).set_(storage).numpy().view(f"u{tensor.itemsize}")
        buffers.setdefault(storage.data_ptr(), Memory(name, storage.data_ptr(), elements))
    return list(buffers.values())
