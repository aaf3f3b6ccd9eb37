"""Patches that make Triton's interpreter match a GPU."""

import dataclasses
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from fused_ntm.testing._subprocess import InterpreterLimitError
from fused_ntm.testing.triton_tools import libdevice
from fused_ntm.testing.triton_tools._triton.patching import (
    launch_config,
    wrap_attribute,
)
from fused_ntm.testing.triton_tools.scheduler import RoundRobinScheduler


def is_volatile_load(options: Sequence[Any]) -> bool:
    """From the arguments of ``create_masked_load`` that follow ``other``, whose count differs by release."""
    return any(options[-1:])  # a load through a descriptor passes its options by keyword


def _interleave_cooperative_launches() -> None:
    """Switch programs at each volatile load. The interpreter itself runs each program to completion."""
    builder, scheduler = interpreter.interpreter_builder, RoundRobinScheduler()
    current = SimpleNamespace(is_cooperative=False)

    @wrap_attribute(interpreter.InterpretedFunction, "run")
    def record_launch_mode(original: Any, *arguments: Any, **options: Any) -> Any:
        current.is_cooperative = options.get("launch_cooperative_grid", False)
        return original(*arguments, **options)

    @wrap_attribute(interpreter.GridExecutor, "__init__")
    def defer_programs(original: Any, executor: Any, kernel: Any, *others: Any, **options: Any) -> None:
        original(executor, kernel, *others, **options)
        programs: list[Callable[[], None]] = []

        def run_program(index: tuple[int, ...], arguments: dict[str, Any]) -> None:
            builder.set_grid_idx(*index)
            with np.errstate(all="ignore"):
                kernel(**arguments)

        # The interpreter finds `triton.language` in a function's globals, so this one gets the kernel's.
        def enqueue_program(**arguments: Any) -> None:
            programs.append(functools.partial(run_program, builder.grid_idx, arguments))
            if len(programs) == math.prod(builder.grid_dim):
                scheduler.run_programs(programs)

        if current.is_cooperative:
            executor.fn = functools.wraps(kernel)(functools.partial(enqueue_program))
            executor.fn.__globals__, executor.fn.__signature__ = kernel.__globals__, inspect.signature(kernel)

    @wrap_attribute(interpreter.InterpreterBuilder, "create_masked_load")
    def yield_and_load(
        original: Any, self: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **hints: Any
    ) -> Any:
        if scheduler.is_running and is_volatile_load(rest):
            index = builder.grid_idx
            scheduler.yield_turn()
            builder.set_grid_idx(*index)
        return original(self, pointers, mask, other, *rest, **hints)


def _interpret_libdevice() -> None:
    """Replace libdevice's functions in their modules, and in those of kernels that import them by name."""
    language, replacements = triton.language, {}

    def call_libdevice(name: str, *arguments: Any, **options: Any) -> Any:
        if name not in libdevice.FUNCTIONS:
            raise NotImplementedError(f"libdevice.{name} is not supported in interpreter mode")
        operands = [interpreter.interpreter_semantic.to_tensor(x) for x in (*arguments, *options.values())]
        dtype = operands[0].dtype
        if dtype.is_int():
            raise NotImplementedError(f"libdevice.{name} of {dtype} is not supported in interpreter mode")
        if dtype not in (language.float32, language.float64):
            raise TypeError(f"libdevice.{name} takes fp32 or fp64, got {dtype}")
        data = libdevice.evaluate_function(name, [operand.handle.data for operand in operands])
        dtype = {"f": dtype, "b": language.int1, "i": language.int64}[data.dtype.kind]
        result_type = (
            language.block_type(dtype, list(data.shape))
            if any(x.type.is_block() for x in operands)
            else dtype
        )
        return language.tensor(interpreter.TensorHandle(data, dtype), result_type)

    for path in ("libdevice", "cuda.libdevice", "hip.libdevice"):
        module = importlib.import_module(f"triton.language.extra.{path}")
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__:
                replacements[function] = vars(module)[name] = functools.partial(call_libdevice, name)

    @wrap_attribute(interpreter.InterpretedFunction, "rewrite")
    def replace_imports(original: Any, function: Any) -> Any:
        if not vars(function).get("has_replaced_imports"):
            function.has_replaced_imports, namespace = True, function.fn.__globals__
            namespace |= {
                name: replacements[value]
                for name, value in namespace.items()
                if inspect.isfunction(value) and value in replacements
            }
        return original(function)


_selection = SimpleNamespace(index=0, count=1, configs={})


def _run_selected_config(autotuner: Any, *arguments: Any, **options: Any) -> Any:
    """Replaces ``Autotuner.run``, whose timing needs a GPU."""
    autotuner.nargs = dict(zip(autotuner.arg_names, arguments))
    configs = autotuner.prune_configs(options)
    config = configs[_selection.index % len(configs)]
    _selection.count = max(_selection.count, len(configs))
    _selection.configs[autotuner.base_fn.__name__] = config.kwargs
    return launch_config(autotuner, config, arguments, options)


def iterate_configs() -> Iterator[dict[str, Any]]:
    """In iteration i, each launched autotuner uses configuration i, until all configurations have run.

    It yields a dictionary that the launches fill with the configuration of each kernel.
    """
    _selection.count = 1
    try:
        while _selection.index < _selection.count:
            _selection.configs = {}
            yield _selection.configs
            _selection.index += 1
    finally:
        _selection.index = 0


@functools.cache
def prepare_interpreter() -> None:
    """Make the interpreter round as a GPU does, run on any NumPy, and skip work that has no effect."""
    language = triton.language
    patched_modules: set[int] = set()
    _interleave_cooperative_launches()
    _interpret_libdevice()
    Autotuner.run = _run_selected_config
    # Outside debug mode, Triton computes an overflow flag for each integer sum and discards it.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    @wrap_attribute(interpreter, "_patch_lang_tensor")
    def patch_scalar_index(original: Any, tensor: Any, *scope: Any) -> None:
        original(tensor, *scope)
        # 3.6 calls int() on an array of shape [1], which NumPy 2.4 rejects.
        tensor.__index__ = lambda self: int(self.handle.data.item())

    @wrap_attribute(interpreter, "_convert_float")
    def round_to_nearest(original: Any, data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if (source, target) == (language.bfloat16, language.float32):
            return data.view(np.uint16).astype(np.uint32) << 16
        if (source, target) != (language.float32, language.bfloat16) or rounding is not None:
            return original(data, source, target, rounding)
        bits = data.view(np.uint32)  # Triton's conversion truncates
        return np.where(np.isnan(data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)

    @wrap_attribute(interpreter.InterpreterBuilder, "create_splat")
    def splat_scalar(original: Any, self: Any, shape: Any, scalar: Any) -> Any:
        # A scalar comparison would be broadcast in its operands' dtype, which 3.9 rejects as a mask.
        result = original(self, shape, scalar)
        if scalar.data.dtype == bool:
            result.data = result.data.astype(bool)
        return result

    @wrap_attribute(interpreter.GridExecutor, "__call__")
    def launch_grid(original: Any, *arguments: Any, **options: Any) -> Any:
        patched_modules.clear()
        try:
            with np.errstate(all="ignore"):  # a GPU raises no floating-point warnings
                return original(*arguments, **options)
        except interpreter.InterpreterError as error:
            cause: BaseException = error
            while isinstance(cause, interpreter.InterpreterError) and cause.__cause__ is not None:
                cause = cause.__cause__
            if not isinstance(cause, NotImplementedError):
                raise
            kernel = arguments[0].fn.__name__
            raise InterpreterLimitError(f"{kernel} cannot be checked without a GPU: {cause}") from None

    @wrap_attribute(interpreter.InterpretedFunction, "__call__")
    def call_device_function(original: Any, function: Any, *arguments: Any, **options: Any) -> Any:
        # Triton patches `triton.language` again on every call; once per module and launch is enough.
        if id(function.fn.__globals__) in patched_modules:
            return function.rewrite()(*arguments, **options)
        patched_modules.add(id(function.fn.__globals__))
        return original(function, *arguments, **options)
