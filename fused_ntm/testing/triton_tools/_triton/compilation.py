"""Compiles launches for a target architecture, with a stub driver in place of a GPU."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fused_ntm.testing.triton_tools._triton.patching import (
    list_kernel_tensors,
    patch_autotuner,
    wrap_attribute,
)


class Launch(NamedTuple):
    kernel: str
    constants: dict[str, Any]
    tensors: list[tuple[str, Tensor]]
    compiled: Any  # Triton's CompiledKernel, or the exception that compilation raised


class _StubDriver:
    """The driver queries that precede compilation. Each target is a separate device, and so a cache key."""

    def __init__(self, target: str) -> None:
        self.name = target
        is_nvidia = target.startswith("sm_")
        warp_size = 64 if target.startswith("gfx9") else 32
        self.target = (
            GPUTarget("cuda", int(target[3:]), warp_size)
            if is_nvidia
            else GPUTarget("hip", target, warp_size)
        )

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> str:
        return self.name

    def get_current_stream(self, device: Any = None) -> int:
        return 0


def set_compile_target(target: str) -> None:
    triton.runtime.driver.set_active(_StubDriver(target))


def watch_compiler(record_launch: Callable[[Launch], None]) -> None:
    """Turn every launch into a compilation for the target of `set_compile_target`."""
    patch_autotuner(lambda runs, _: [run() for run in runs])

    @wrap_attribute(JITFunction, "run")
    def compile_launch(
        original: Any, kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any
    ) -> Any:
        try:
            compiled = original(kernel, *arguments, grid=grid, warmup=True, **options)
        except Exception as error:
            compiled = error
        defaults = {name: value.default for name, value in inspect.signature(kernel.fn).parameters.items()}
        bound = {**defaults, **dict(zip(kernel.arg_names, arguments)), **options}
        constants = {
            parameter.name: bound[parameter.name] for parameter in kernel.params if parameter.is_constexpr
        }
        tensors = list_kernel_tensors(kernel.arg_names, arguments, options)
        record_launch(Launch(kernel.fn.__name__, constants, tensors, compiled))
        return compiled


def get_cuobjdump_path() -> str:
    return triton.knobs.nvidia.cuobjdump.path
