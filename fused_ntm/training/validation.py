"""Validation of a run's options."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= value <= high:
        bound = f"at least {low}" if value < low else f"at most {high:,}"
        raise ValueError(f"{name} must be {bound}, got {value}")


def validate_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """`check_integer` that also accepts NumPy integers. Returns an ``int``, which JSON can store."""
    value = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value
    check_integer(name, value, low, high)
    return value


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device ``name`` after a test allocation. The default is CUDA if available, else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros((), device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the device type
        raise ValueError(f"device {str(name)!r} cannot be used: {error}") from error
    return probe.device
