"""The launch cache against Triton's own launch path, with the driver stub."""

import importlib
import shutil
from functools import partial

import pytest
import torch

from fused_ntm.testing import _subprocess
from tests.kernels.gpu.simulator.driver_stub import install_driver_stub

pytest.importorskip("triton")

pytestmark = [
    pytest.mark.skipif(not shutil.which("cc"), reason="Triton's launcher needs a C compiler"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the stub would collide with the real driver"),
]

# The last one patches Triton for the rest of the process.
CHECKS = ["specializations", "hooks", "threads", "device_change", "unsupported_argument", "compile_report"]


def run_checks():
    """The traceback of each check, or None if it passed."""
    with install_driver_stub() as stub:
        checks = importlib.import_module("tests.kernels.gpu.runtime.launch_checks")
        return {
            name: _subprocess.capture_traceback(partial(getattr(checks, f"check_{name}"), stub))[1]
            for name in CHECKS
        }


def test_cached_launches_match_triton():
    tracebacks = _subprocess.call_in_subprocess(run_checks, environment={"TRITON_INTERPRET": "0"})
    assert not any(tracebacks.values()), "\n".join(filter(None, tracebacks.values()))
