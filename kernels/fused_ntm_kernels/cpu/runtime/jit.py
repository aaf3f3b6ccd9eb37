"""Decorators for the functions that kernels call. This file holds every use of Numba's private compiler API.

``numba.njit`` would optimize each function, and generate its machine code, once by itself and again
in every caller. A device function is only lowered to LLVM IR, and the kernel is optimized once as
a whole, which takes a third of the time.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import config, types
from numba.core import compiler
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin


def get_target_features() -> str:
    """The instruction sets that Numba compiles for, as in "+avx2,-avx512f"."""
    return get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def clear_cache(function: Callable[..., Any]) -> None:
    """Empties the index of ``function``'s cache on disk."""
    FunctionCache(function).flush()


class _UnoptimizedLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _define_function(function: Callable[..., Any], inline: bool) -> Any:
    @cache
    def lower_function(argument_types: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        flags.error_model, flags.forceinline = "numpy", inline
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        typingctx, context = cpu_target.typing_context, cpu_target.target_context
        library = _UnoptimizedLibrary(context.codegen(), function.__name__)
        return compiler.compile_extra(typingctx, context, function, argument_types, None, flags, {}, library)

    class CallTemplate(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, args: Any, kwargs: Any) -> Any:
            # Without `unliteral`, the function would be lowered again for each constant argument.
            return None if kwargs else lower_function(tuple(map(types.unliteral, args))).signature

        def get_impl_key(self, signature: Any) -> Any:
            return function

    @lower_builtin(function, types.VarArg(types.Any))
    def lower_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = lower_function(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, args)

    infer_global(function, types.Function(CallTemplate))
    return function


def device_function(function: Callable[..., Any]) -> Any:
    """Makes ``function`` callable from kernels, with positional arguments. It is lowered once per dtype."""
    return _define_function(function, inline=False)


def inline_function(function: Callable[..., Any]) -> Any:
    """A `device_function` that is always inlined."""
    return _define_function(function, inline=True)
