"""The installed versions, the devices, and the backends that are available on them."""

import os
import platform
from importlib import metadata
from typing import NamedTuple

import torch

from fused_ntm import __version__, backends

_VARIABLES = ("FUSED_NTM_BACKEND", "TRITON_INTERPRET")


class Device(NamedTuple):
    name: str
    description: str
    auto: str  # the backend that "auto" takes for its tensors


class Environment(NamedTuple):
    versions: dict[str, str]
    devices: list[Device]
    backends: dict[str, str]  # where each one runs, or why it cannot
    variables: dict[str, str]  # those that are set and change the choice of backend


def describe() -> Environment:
    versions = {"fused-ntm": __version__, "python": platform.python_version(), "torch": torch.__version__}
    versions |= {name: _get_installed_version(name) for name in ("triton", "numba", "numpy")}
    descriptions = {
        "cpu": f"{platform.system()} {platform.machine()}, torch threads: {torch.get_num_threads()}"
    }
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        descriptions[f"cuda:{index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
    if torch.backends.mps.is_available():
        descriptions["mps"] = "Apple GPU"
    probes = {name: torch.empty(0, device=name) for name in descriptions}
    return Environment(
        versions,
        [
            Device(name, text, backends.resolve_backend("auto", probes[name]))
            for name, text in descriptions.items()
        ],
        {name: _describe_availability(name, probes) for name in backends.BACKEND_NAMES if name != "auto"},
        {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)},
    )


def _get_installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_availability(backend: str, probes: dict[str, torch.Tensor]) -> str:
    devices, error_message = [], ""
    for name, probe in probes.items():
        try:
            backends.resolve_backend(backend, probe)
            devices.append(name)
        except RuntimeError as error:
            error_message = str(error)
    return f"available on {', '.join(devices)}" if devices else f"not available: {error_message}"
