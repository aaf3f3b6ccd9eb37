"""Generates the launcher of one specialization of a kernel.

Triton computes a cache key from all arguments at every launch, which takes longer than a small
kernel runs. A launcher generated here is straight-line Python: it checks that the arguments select
the same compiled kernel as those it was generated from, and passes the tensors' addresses to
Triton's C launcher. For ``kernel(out, (x, 32), None, CONFIG)`` it is, in outline::

    v0, v1, v2, v3 = arguments
    if not (v3 is c0 or ...): return False
    if not type(v1) is c1: return False
    v4, v5 = v1
    if not (v0.dtype is c2 and v4.dtype is c2 and v5 % 16 == 0 and v2 is None and ...): return False
    v6 = v0.data_ptr(); v7 = v4.data_ptr()
    if (v6 | v7) & 15: return False
    run(grid_x, grid_y, grid_z, stream, ..., v6, (v7, v5), v2, v3)
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from triton.runtime import driver

# Takes the three grid sizes, the arguments and the options. Returns False, without launching, on a mismatch.
Launcher = Callable[[int, int, int, Sequence[Any], Mapping[str, Any]], bool]

# The values that Triton passes as i32, as i64 and as u64.
_INTEGER_RANGES = (-(2**31), 2**31), (2**31, 2**63), (-(2**63), -(2**31)), (2**63, 2**64)


class UnsupportedArgumentError(TypeError):
    """Triton specializes on this argument in a way that no generated guard checks."""


class _LauncherSource:
    """Collects the guards of a launcher, in groups that run from the most to the least selective."""

    def __init__(self, device_index: int) -> None:
        self.device_index = device_index
        self.namespace: dict[str, Any] = {}
        self.constant_guards: list[str] = []
        self.unpacking: list[str] = []
        self.value_guards: list[str] = []
        self.address_loads: list[str] = []
        self.aligned_addresses: list[str] = []
        self.misaligned_addresses: list[str] = []
        self._counter = itertools.count()

    def make_variable(self) -> str:
        return f"v{next(self._counter)}"

    def bind_constant(self, value: Any) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def add_constant(self, name: str, value: Any) -> str:
        expected = self.bind_constant(value)
        self.constant_guards.append(
            f"({name} is {expected} or type({name}) is type({expected}) and {name} == {expected})"
        )
        return name

    def add_argument(self, name: str, value: Any, on_value: bool = True, on_alignment: bool = True) -> str:
        """Guard the variable ``name``, and return the expression that the C launcher gets for it."""
        if isinstance(value, Tensor):
            return self._add_tensor(name, value, on_value and on_alignment)
        if isinstance(value, tuple):
            return self._add_tuple(name, value)
        if value is None:
            self.value_guards.append(f"{name} is None")
        elif type(value) is int:
            self._add_integer(name, value, on_value, on_alignment)
        elif type(value) in (bool, float):
            self.value_guards.append(f"type({name}) is {type(value).__name__}")
        else:
            raise UnsupportedArgumentError(f"no guard exists for an argument of type {type(value).__name__}")
        return name

    def _add_tensor(self, name: str, tensor: Tensor, on_alignment: bool) -> str:
        address = self.make_variable()
        self.value_guards.append(f"{name}.dtype is {self.bind_constant(tensor.dtype)}")
        self.address_loads.append(f"{address} = {name}.data_ptr()")
        if on_alignment:
            (self.misaligned_addresses if tensor.data_ptr() % 16 else self.aligned_addresses).append(address)
        # For a tensor, the C launcher queries the driver for its device address, which pinned memory needs.
        return address if tensor.get_device() == self.device_index else name

    def _add_tuple(self, name: str, items: tuple[Any, ...]) -> str:
        names = [self.make_variable() for _ in items]
        self.unpacking.append(f"if type({name}) is not {self.bind_constant(type(items))}: return False")
        self.unpacking.append(f"[{', '.join(names)}] = {name}")
        # Triton specializes on the items of a tuple even if its parameter is in `do_not_specialize`.
        expressions = [self.add_argument(item_name, item) for item_name, item in zip(names, items)]
        return name if expressions == names else f"({', '.join(expressions)},)"

    def _add_integer(self, name: str, value: int, on_value: bool, on_alignment: bool) -> None:
        start, stop = next(bounds for bounds in _INTEGER_RANGES if bounds[0] <= value < bounds[1])
        conditions = [f"type({name}) is int", f"{start} <= {name} < {stop}"]
        if on_value:
            conditions.append(f"{name} {'==' if value == 1 else '!='} 1")
        if on_value and on_alignment:
            conditions.append(f"{name} % 16 {'!=' if value % 16 else '=='} 0")
        # CPython shares small integers, so the identity test decides most launches.
        self.value_guards.append(f"({name} is {self.bind_constant(value)} or {' and '.join(conditions)})")


def _reject_unless(conditions: Sequence[str]) -> list[str]:
    return [f"if not ({' and '.join(conditions)}): return False"] if conditions else []


def generate_launcher(
    kernel: Any, compiled: Any, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Launcher:
    """The launcher of ``compiled``, which Triton has just launched for these arguments and options."""
    source, active_driver = _LauncherSource(arguments[0].get_device()), driver.active
    names = [source.make_variable() for _ in arguments]
    option_names = {key: source.make_variable() for key in options}
    expressions = []
    for index, parameter in enumerate(kernel.params):
        if index < len(arguments):
            name, value = names[index], arguments[index]
        elif parameter.name in options:
            name, value = option_names[parameter.name], options[parameter.name]
        else:
            expressions.append(source.bind_constant(parameter.default))
            continue
        specialized = not parameter.do_not_specialize, not parameter.do_not_specialize_on_alignment
        expressions.append(
            source.add_constant(name, value)
            if parameter.is_constexpr
            else source.add_argument(name, value, *specialized)
        )
    for key in options.keys() - kernel.arg_names:
        source.add_constant(option_names[key], options[key])

    alignment_guards = [f"{address} & 15" for address in source.misaligned_addresses]
    if source.aligned_addresses:
        alignment_guards.append(f"not ({' | '.join(source.aligned_addresses)}) & 15")
    context_guards = [
        f"len(options) == {len(options)}",
        f"{names[0]}.get_device() == {source.device_index}",
        "driver.active is active",
        "get_current_device() == device",
    ]
    checks = [
        f"[{', '.join(names)}] = arguments",
        *[f"{name} = options[{key!r}]" for key, name in option_names.items()],
        *_reject_unless(source.constant_guards),
        *source.unpacking,
        *_reject_unless(source.value_guards + context_guards),
        *source.address_loads,
        *_reject_unless(alignment_guards),
    ]
    lines = [
        "def launch_specialization(grid_x, grid_y, grid_z, arguments, options):",
        "    try:",
        *[f"        {line}" for line in checks],
        "    except (AttributeError, KeyError, ValueError):  # not a tensor, missing option, wrong length",
        "        return False",
        "    run(grid_x, grid_y, grid_z, get_current_stream(device), function, metadata, None, None, None,",
        f"        {', '.join(expressions)})",
        "    return True",
    ]
    namespace = source.namespace | {
        "driver": driver,
        "active": active_driver,
        "device": active_driver.get_current_device(),
        "get_current_device": active_driver.get_current_device,
        "get_current_stream": active_driver.get_current_stream,
        "compiled": compiled,  # owns the module that `function` points into
        "run": compiled.run.__call__,
        "function": compiled.function,
        "metadata": compiled.packed_metadata,
    }
    exec(compile("\n".join(lines), f"<launcher of {kernel.__name__}>", "exec"), namespace)
    return namespace["launch_specialization"]
