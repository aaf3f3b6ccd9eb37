"""`launch_kernel`, through which every kernel is launched, and its launch cache.

The cache has a generated launcher for each specialization that a kernel has run with.

Threads share the cache without a lock: an entry is an immutable tuple that is replaced whole, and a
lost update only causes one more launch through Triton.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from triton import knobs
from triton.compiler import CompiledKernel

from fused_ntm_kernels.gpu.runtime.device import get_target
from fused_ntm_kernels.gpu.runtime.specialization import Launcher, UnsupportedArgumentError, generate_launcher

MAX_LAUNCHERS_PER_KERNEL = 64

# Most recently used first. The key is the kernel's Python function, since a JITFunction hashes slowly.
_launchers: dict[Any, tuple[Launcher, ...]] = {}
_runtime, _compilation = knobs.runtime, knobs.compilation


def _is_instrumented(kernel: Any) -> bool:
    """Whether a hook or a debugging mode is active that requires Triton's launch path."""
    enter_hook, exit_hook = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    return bool(
        getattr(enter_hook, "calls", enter_hook)  # a HookChain, a function or None
        or getattr(exit_hook, "calls", exit_hook)
        or kernel.pre_run_hooks
        or _runtime.debug
        or _runtime.add_stages_inspection_hook
        or _compilation.instrumentation_mode
    )


def launch_cached(
    kernel: Any, grid: Sequence[int], arguments: Sequence[Any], options: Mapping[str, Any]
) -> bool:
    """Launch on the current device if a cached launcher accepts the arguments. Returns whether one did."""
    launchers = _launchers.get(kernel.fn)
    if launchers is None or _is_instrumented(kernel):
        return False
    grid_x, grid_y, grid_z = (*grid, 1, 1)[:3]
    for launcher in launchers:
        if launcher(grid_x, grid_y, grid_z, arguments, options):
            if launcher is not launchers[0]:
                _launchers[kernel.fn] = launcher, *[other for other in launchers if other is not launcher]
            return True
    return False


def launch_and_cache(
    kernel: Any, grid: Sequence[int], arguments: Sequence[Any], options: Mapping[str, Any]
) -> None:
    """Launch through Triton, which compiles if necessary, and cache a launcher for what it selects."""
    # Triton's default for fused multiply-adds depends on its release.
    compiled = kernel[grid](*arguments, enable_fp_fusion=True, **options)
    # The interpreter returns no kernel, and a compile check loads none. AMD's backend also specializes
    # on the size of each tensor's storage.
    is_loaded = isinstance(compiled, CompiledKernel) and compiled.function is not None
    if is_loaded and compiled.metadata.target.backend == "cuda" and not _is_instrumented(kernel):
        with suppress(UnsupportedArgumentError):
            launcher = generate_launcher(kernel, compiled, arguments, options)
            _launchers[kernel.fn] = (launcher, *_launchers.get(kernel.fn, ()))[:MAX_LAUNCHERS_PER_KERNEL]


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run ``kernel[grid](*arguments, **options)`` on the current stream of the first argument's device.

    Triton itself uses the current device, whichever the tensors are on. The caller must have checked that
    every tensor is on that device or in pinned memory: a cached launch does not.
    """
    if not launch_cached(kernel, grid, arguments, options):
        with torch.cuda.device_of(arguments[0]):
            if not launch_cached(kernel, grid, arguments, options):
                launch_and_cache(kernel, grid, arguments, options)


def get_max_register_options(num_warps: int) -> dict[str, int]:
    """The launch options that give each thread as many registers as the GPU allows.

    Without ``maxnreg``, ptxas may spill so that a second program fits on the SM. On AMD, more than four
    warps halve a thread's registers.
    """
    backend = getattr(get_target(), "backend", None)
    if backend == "cuda":
        return {"num_warps": num_warps, "maxnreg": 255}
    return {"num_warps": min(num_warps, 4) if backend == "hip" else num_warps}
