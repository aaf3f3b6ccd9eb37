"""Makes functions and modules single nodes for `torch.fx`, and refuses `torch.jit.script` clearly."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

from torch.fx import Proxy
from torch.fx.node import map_aggregate

from fused_ntm._torch import may_be_fx_tracing

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def find_tracer(arguments: Any) -> Any:
    """The tracer of a `Proxy` among the nested ``arguments``, or None."""
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return next((leaf.tracer for leaf in leaves if isinstance(leaf, Proxy)), None)


def refuse_scripting(name: str) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script does not support {name}: use torch.export.export or torch.compile instead"
    )


def make_leaf(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Unlike `torch.fx.wrap`, this holds under whatever name the caller has imported ``function``."""

    @wraps(function)
    def call_or_record(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if may_be_fx_tracing() and (tracer := find_tracer((args, kwargs))) is not None:
            return tracer.create_proxy("call_function", call_or_record, args, kwargs)
        return function(*args, **kwargs)

    name = f"{function.__module__}.{function.__name__}"
    vars(call_or_record)["__prepare_scriptable__"] = partial(refuse_scripting, name)
    return call_or_record
