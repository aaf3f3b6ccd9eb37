"""Reports the memory accesses of interpreted kernels to an `Observer`."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import triton
from torch import Tensor
from triton.runtime import interpreter

from fused_ntm.testing import _poison
from fused_ntm.testing.triton_tools._triton.interpretation import is_volatile_load, prepare_interpreter
from fused_ntm.testing.triton_tools._triton.patching import (
    list_kernel_tensors,
    patch_autotuner,
    wrap_attribute,
)

Site = tuple[tuple[str, int], ...]  # (file, line) of an access, innermost frame first

# The upper bits of an interpreted pointer hold its argument's index, which survives pointer arithmetic.
_TAG_SHIFT = 52
_LIBRARY_PATHS = (
    os.path.dirname(triton.__file__) + os.sep,
    os.path.dirname(_poison.__file__) + os.sep,  # all of `fused_ntm.testing`
    threading.__file__,
)


def _propagate_poison() -> None:
    """Arithmetic preserves a NaN's payload. Conversions, NumPy's ``exp`` and ``tl.max`` would lose it."""

    def run_elementwise(original: Any, builder: Any, source: Any, *rest: Any) -> Any:
        result = original(builder, source, *rest)
        if source.dtype.is_floating() and result.dtype.is_floating():
            _poison.poison_values(result.data, _poison.is_poison(source.data, True))
        return result

    for name in ("cast_impl", "create_fp_to_fp", "unary_op", "create_erf"):
        wrap_attribute(interpreter.InterpreterBuilder, name)(run_elementwise)

    @wrap_attribute(interpreter.ReduceOps, "apply_impl")
    def run_reduction(original: Any, reduction: Any, sources: Any) -> Any:
        results = original(reduction, sources)
        source, result = sources[0], results[0] if isinstance(results, (tuple, list)) else results
        # A user-defined combine function may ignore lanes, for example by a mask operand.
        if source.dtype.is_floating() and reduction.combine_fn.fn.__module__.startswith("triton."):
            undefined = _poison.is_poison(source.handle.data, True).any(reduction.axis)
            _poison.poison_values(result.handle.data, undefined.reshape(result.handle.data.shape))
        return results


def get_current_site() -> Site:
    """The call stack of the running kernel, without frames of Triton or of this package."""
    frame: Any = sys._getframe(1)
    site = []
    while frame and not (frame.f_code.co_name == "__call__" and "args_dev" in frame.f_code.co_varnames):
        if not frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
            site.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(site)


class Access(NamedTuple):
    """One load or store, flattened: an entry per lane of its tile."""

    arguments: np.ndarray  # the index of the tensor that the pointer came from, or -1
    addresses: np.ndarray
    active: np.ndarray  # the observer deactivates the lanes that must not access memory


class Observer(Protocol):
    def handle_launch(self, kernel: str, num_warps: int, tensors: list[tuple[str, Tensor, Tensor]]) -> None:
        """Each entry of ``tensors`` is (name, the tensor passed, the interpreter's host copy)."""

    def handle_program_switch(self, index: tuple[int, ...]) -> None:
        """The program starts, or in a cooperative launch resumes."""

    def handle_barrier(self) -> None: ...

    def handle_load(
        self, access: Access, read_values: Callable[[], np.ndarray], has_other: bool, is_volatile: bool
    ) -> None:
        """Must call ``read_values``, and may change the values that it returns."""

    def handle_store(self, access: Access, values: np.ndarray) -> None: ...

    def handle_atomic(
        self, access: Access, operands: np.ndarray, update: Callable[[], np.ndarray], reads_old_value: bool
    ) -> None:
        """Must call ``update``, which returns the old values. Only an exchange does not read them."""

    def handle_gather(self, indices: np.ndarray, size: int) -> None: ...


def watch_interpreter(observer: Observer) -> None:
    """Report every launch, barrier and memory access of interpreted kernels to ``observer``."""
    prepare_interpreter()
    patch_autotuner(_poison.run_alternatives)
    _propagate_poison()
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    current = SimpleNamespace(num_warps=4)

    def decode_pointers(pointers: Any, mask: Any = True) -> tuple[Access, Any, Any]:
        """Also returns the untagged pointers and the mask, which aliases ``Access.active``."""
        shape = pointers.data.shape
        tagged = pointers.data.astype(np.int64).ravel()
        tags = (tagged + (1 << _TAG_SHIFT - 1)) >> _TAG_SHIFT
        addresses = tagged - (tags << _TAG_SHIFT)
        active = np.broadcast_to(mask.data if isinstance(mask, handle) else mask, shape).astype(
            bool, order="C"
        )
        untagged = handle(addresses.view(np.uint64).reshape(shape), pointers.dtype)
        return Access(tags - 1, addresses, active.reshape(-1)), untagged, handle(active, triton.language.int1)

    @wrap_attribute(interpreter.InterpretedFunction, "run")
    def record_warp_count(original: Any, *arguments: Any, **options: Any) -> Any:
        current.num_warps = options.get("num_warps", 4)
        return original(*arguments, **options)

    @wrap_attribute(interpreter.GridExecutor, "_init_args_hst")
    def bind_arguments(original: Any, executor: Any, arguments: Any, options: Any) -> Any:
        host_arguments = original(executor, arguments, options)
        tensors = list_kernel_tensors(executor.arg_names, arguments, options)
        copies = [tensor for _, tensor in list_kernel_tensors(executor.arg_names, *host_arguments)]
        observer.handle_launch(
            executor.fn.__name__, current.num_warps, [(*pair, copy) for pair, copy in zip(tensors, copies)]
        )
        for index, copy in enumerate(copies):
            vars(copy)["data_ptr"] = functools.partial(int, copy.data_ptr() + (index + 1 << _TAG_SHIFT))
        return host_arguments

    @wrap_attribute(builder, "set_grid_idx")
    def switch_program(original: Any, self: Any, *index: int) -> None:
        original(self, *index)
        observer.handle_program_switch(index)

    @wrap_attribute(builder, "create_barrier")
    def observe_barrier(original: Any, *arguments: Any) -> None:
        observer.handle_barrier()

    @wrap_attribute(builder, "create_masked_load")
    def observe_load(
        original: Any, self: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **hints: Any
    ) -> Any:
        access, pointers, mask = decode_pointers(pointers, mask)
        results = []

        def read_values() -> np.ndarray:
            results.append(original(self, pointers, mask, other, *rest, **hints))
            return results[0].data.reshape(-1)

        observer.handle_load(access, read_values, other is not None, is_volatile_load(rest))
        return results[0]

    def observe_atomic(access: Access, value: Any, update: Callable[[], Any], reads_old_value: bool) -> Any:
        update_once = functools.cache(update)
        observer.handle_atomic(
            access, value.data.ravel(), lambda: update_once().data.reshape(-1), reads_old_value
        )
        return update_once()

    @wrap_attribute(builder, "create_masked_store")
    def observe_store(original: Any, self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        access, pointers, mask = decode_pointers(pointers, mask)
        observer.handle_store(access, np.broadcast_to(value.data, pointers.data.shape).ravel())
        return original(self, pointers, value, mask, *rest)

    @wrap_attribute(builder, "create_atomic_rmw")
    def observe_atomic_rmw(
        original: Any, self: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any
    ) -> Any:
        access, pointers, mask = decode_pointers(pointers, mask)
        update = functools.partial(original, self, operation, pointers, value, mask, *rest)
        return observe_atomic(access, value, update, operation.name != "XCHG")

    @wrap_attribute(builder, "create_atomic_cas")
    def observe_atomic_cas(
        original: Any, self: Any, pointers: Any, expected: Any, value: Any, *rest: Any
    ) -> Any:
        access, pointers, _ = decode_pointers(pointers)

        def compare_and_swap() -> Any:
            return original(self, pointers, expected, value, *rest) if access.active.all() else expected

        return observe_atomic(access, value, compare_and_swap, True)

    @wrap_attribute(builder, "create_gather")
    def observe_gather(original: Any, self: Any, source: Any, indices: Any, axis: int) -> Any:
        size = source.data.shape[axis]
        observer.handle_gather(indices.data, size)
        return original(self, source, handle(indices.data % size, indices.dtype), axis)
