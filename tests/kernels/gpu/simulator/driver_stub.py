"""Connects Triton's real compiler and C launcher to a stub of the CUDA driver, which runs no kernel."""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fused_ntm import backends
from fused_ntm.testing.triton_tools import compiler


class RecordedLaunch(NamedTuple):
    function: int  # a different handle for each compiled kernel
    configuration: tuple[int, ...]  # the grid, the block, and the bytes of shared memory
    parameters: tuple[int, ...]  # 8 bytes each; those beyond a narrower parameter's size are arbitrary


class DriverStub:
    def __init__(self, library):
        self.library = library

    def get_launch_count(self):
        return ctypes.c_uint64.in_dll(self.library, "launch_count").value

    def record_launch(self, launch_kernel, parameter_count):
        """Call ``launch_kernel``, which must launch once, and return what the driver received."""
        count_before = self.get_launch_count()
        recorded_count = ctypes.c_uint32.in_dll(self.library, "parameter_count")
        recorded_count.value = parameter_count
        try:
            launch_kernel()
        finally:
            recorded_count.value = 0
        assert self.get_launch_count() == count_before + 1
        return RecordedLaunch(
            ctypes.c_uint64.in_dll(self.library, "launched_function").value,
            tuple((ctypes.c_uint32 * 7).in_dll(self.library, "configuration")),
            tuple((ctypes.c_uint64 * parameter_count).in_dll(self.library, "parameters")),
        )


@contextmanager
def install_driver_stub(target="sm_90"):
    """Patches Triton for the rest of the process, which must not have ``TRITON_INTERPRET=1``."""
    with tempfile.TemporaryDirectory() as directory:
        library = _build_library(directory)
        _patch_triton(target)
        backends.triton_accepts_cpu = True
        yield DriverStub(library)


def _build_library(directory):
    library, source = Path(directory, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True
    )
    os.environ["TRITON_LIBCUDA_PATH"] = directory
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton's launcher names many functions that a launch never calls
    return ctypes.CDLL(library)


def _patch_triton(target):
    import triton
    from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

    from fused_ntm.testing.triton_tools import _triton

    _triton.set_compile_target(target)
    driver, handles = triton.runtime.driver.active, itertools.count(1)
    driver.launcher_cls, driver.utils = CudaLauncher, CudaUtils()
    driver.utils.load_binary = lambda *_: (1, next(handles), 0, 0, 1024)
    driver.utils.unload_module = lambda _: None
    driver.utils.get_device_properties = lambda _: {"max_shared_mem": compiler.SHARED_LIMITS[target]}
