"""The properties of the GPU and the compiler that launch configurations depend on."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import driver

from fused_ntm_kernels.gpu.primitives.numerics import INTERPRETED

TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


class DeviceInfo(NamedTuple):
    name: str
    sm_count: int


# CPU tensors reach these kernels only in the interpreter and in compile checks.
INTERPRETER_INFO = DeviceInfo("Triton interpreter", 8)


@cache
def get_device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":
        return INTERPRETER_INFO
    properties = torch.cuda.get_device_properties(device)
    return DeviceInfo(properties.name, properties.multi_processor_count)


@cache
def _query_target(active_driver: Any, device: Any) -> Any:
    return active_driver.get_current_target()


def get_target() -> Any:
    """Triton's ``GPUTarget`` for the current device, or None in the interpreter.

    ``target_info`` queries the device at every call, which takes longer than a launch.
    """
    if INTERPRETED:
        return None
    active_driver = driver.active
    return _query_target(active_driver, active_driver.get_current_device())
