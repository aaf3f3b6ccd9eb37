"""Helpers that the interpreter's and the compiler's patches share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from triton.runtime.autotuner import Autotuner

from fused_ntm._torch import list_named_tensors, tree_map


def wrap_attribute(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace ``owner.name`` by the decorated function, whose first argument is the original."""

    def install_wrapper(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: replacement(original, *arguments, **options))

    return install_wrapper


def launch_config(autotuner: Any, config: Any, arguments: Any, options: dict[str, Any]) -> Any:
    autotuner.best_config = config
    if config.pre_hook:
        config.pre_hook({**autotuner.nargs, **options, **config.all_kwargs()})
    return autotuner.fn.run(*arguments, **options, **config.all_kwargs())


def patch_autotuner(run_all: Callable[[Sequence[Callable[[], None]], Sequence[Tensor]], Any]) -> None:
    """Replace autotuning, which needs a GPU, by ``run_all(one launch per configuration, tensors)``."""

    def run_autotuner(autotuner: Any, *arguments: Any, **options: Any) -> None:
        autotuner.nargs = dict(zip(autotuner.arg_names, arguments))
        run_all(
            [
                functools.partial(launch_config, autotuner, config, arguments, options)
                for config in autotuner.prune_configs(options)
            ],
            [tensor for _, tensor in list_kernel_tensors(autotuner.arg_names, arguments, options)],
        )

    Autotuner.run = run_autotuner


def _unwrap_tensor(value: Any) -> Any:
    """Triton's descriptors and reinterpreted tensors hold their tensor in ``base``."""
    return value if isinstance(value, Tensor) else getattr(value, "base", value)


def list_kernel_tensors(names: Any, arguments: Any, options: dict[str, Any]) -> list[tuple[str, Tensor]]:
    """The tensors among a launch's positional ``arguments`` and keyword ``options``, with their paths."""
    bound = tree_map(_unwrap_tensor, {**dict(zip(names, arguments)), **options})
    return [pair for name, value in bound.items() for pair in list_named_tensors(name, value)]
