"""Every use of Triton's private API. `make test-long` runs it on Triton 3.6 and the newest release.

The ``watch_*`` functions patch Triton permanently, so only a check's subprocess calls them.
"""

from fused_ntm.testing.triton_tools._triton.compilation import (
    Launch,
    get_cuobjdump_path,
    set_compile_target,
    watch_compiler,
)
from fused_ntm.testing.triton_tools._triton.instrumentation import (
    Access,
    Site,
    get_current_site,
    watch_interpreter,
)
from fused_ntm.testing.triton_tools._triton.interpretation import iterate_configs, prepare_interpreter
from fused_ntm.testing.triton_tools._triton.patching import list_kernel_tensors

__all__ = [
    "Access",
    "Launch",
    "Site",
    "get_cuobjdump_path",
    "get_current_site",
    "iterate_configs",
    "list_kernel_tensors",
    "prepare_interpreter",
    "set_compile_target",
    "watch_compiler",
    "watch_interpreter",
]
