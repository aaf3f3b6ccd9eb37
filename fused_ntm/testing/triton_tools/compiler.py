"""Compiles Triton kernels ahead of time for GPU architectures, and reports their resource usage."""

import inspect
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fused_ntm import backends
from fused_ntm.testing import _subprocess

TARGETS = ("sm_80", "sm_90", "sm_120", "gfx942")
# Bytes of shared memory available to one program (CTA).
SHARED_LIMITS = {
    "sm_80": 163 * 1024,
    "sm_86": 99 * 1024,
    "sm_89": 99 * 1024,
    "sm_90": 227 * 1024,
    "sm_100": 227 * 1024,
    "sm_120": 99 * 1024,
    "gfx90a": 64 * 1024,
    "gfx942": 64 * 1024,
    "gfx950": 160 * 1024,
    "gfx1100": 64 * 1024,
}


@dataclass(frozen=True)
class CompiledKernel:
    """One specialization of a kernel on one architecture."""

    kernel: str
    target: str
    constants: dict[str, Any]  # its `tl.constexpr` arguments
    dtypes: dict[str, str]  # of its tensor arguments, such as "float32"
    shapes: dict[str, tuple[int, ...]]  # of its tensor arguments at the first launch
    error: str | None = None  # the compile error; the following fields are then 0
    warps: int = 0
    registers: int = 0  # per thread
    spills: int = 0  # bytes of local memory per thread
    shared: int = 0  # bytes per program
    instructions: int = 0
    barriers: int = 0
    tf32: bool = False  # whether any `tl.dot` rounds its operands to TF32

    @property
    def problem(self) -> str | None:
        """Why a launch would fail, or None. Triton checks the shared memory limit only at launch."""
        if self.shared > (limit := SHARED_LIMITS[self.target]):
            return f"needs {self.shared} bytes of shared memory; {self.target} has {limit}"
        return self.error

    def __str__(self) -> str:
        constants = " ".join(f"{name}={value}" for name, value in self.constants.items())
        resources = self.warps, self.registers, self.spills, self.shared, self.instructions, self.barriers
        description = f"{self.kernel} [{' '.join(dict.fromkeys(self.dtypes.values()))}] {constants}"
        row = _ROW_FORMAT.format(self.target, *resources, "yes" if self.tf32 else "no", description).rstrip()
        return f"{row}\n  {self.problem}" if self.problem else row


_ROW_FORMAT = "{:<8}{:>5}{:>10}{:>7}{:>8}{:>13}{:>9}{:>5}  {}"
_HEADINGS = "target", "warps", "registers", "spills", "shared", "instructions", "barriers", "tf32", "kernel"


@dataclass(frozen=True)
class CompileReport:
    kernels: tuple[CompiledKernel, ...]
    error: str | None  # the traceback, if the function raised

    @property
    def passed(self) -> bool:
        """Whether there were kernels and each would launch. Spills and TF32 do not fail the report."""
        return (
            bool(self.kernels) and self.error is None and not any(kernel.problem for kernel in self.kernels)
        )

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join(
            [_ROW_FORMAT.format(*_HEADINGS), *map(str, self.kernels), *filter(None, [self.error])]
        )


def compile_report(entry: str, targets: Sequence[str] = TARGETS) -> CompileReport:
    """Compile the Triton kernels that a function launches, exactly as they would be specialized.

    Args:
        entry: ``"module:function"``. The function takes no argument, and is called once per target in
            a subprocess. It launches on CPU tensors. Nothing runs, so outputs stay unwritten.
        targets: Architectures, from the keys of `SHARED_LIMITS`.
    """
    _subprocess.check_entry(entry)
    targets = [targets] if isinstance(targets, str) else list(targets)
    if not targets or any(target not in SHARED_LIMITS for target in targets):
        raise ValueError(f"targets must be a non-empty subset of {', '.join(SHARED_LIMITS)}, got {targets}")
    return _subprocess.call_in_subprocess(
        _compile_in_process, entry, targets, environment={"TRITON_INTERPRET": "0"}
    )


def _compile_in_process(entry: str, targets: Sequence[str]) -> CompileReport:
    from fused_ntm.testing.triton_tools import _triton

    backends.triton_accepts_cpu = True
    kernels: dict[tuple[str, ...], CompiledKernel] = {}

    def record_launch(launch: _triton.Launch) -> None:
        constants = {name: _make_picklable(value) for name, value in launch.constants.items()}
        has_failed = isinstance(launch.compiled, Exception)
        key = target, launch.kernel, f"{constants}{launch.compiled}" if has_failed else launch.compiled.hash
        if key not in kernels:
            dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in launch.tensors}
            shapes = {name: tuple(tensor.shape) for name, tensor in launch.tensors}
            resources = (
                {"error": _format_compile_error(launch.compiled)}
                if has_failed
                else _read_resources(launch.compiled, target)
            )
            kernels[key] = CompiledKernel(launch.kernel, target, constants, dtypes, shapes, **resources)

    def run_entry() -> None:
        if inspect.isgenerator(result := function()):
            for _ in result:
                pass

    _triton.watch_compiler(record_launch)
    _triton.set_compile_target(targets[0])  # a module may query the target on import
    function = _subprocess.resolve_entry(entry)
    for target in targets:
        _triton.set_compile_target(target)
        _, error = _subprocess.capture_traceback(run_entry)
        if error:
            break
    return CompileReport(tuple(kernels.values()), error)


def _make_picklable(value: Any) -> Any:
    """A constant in a form that the caller can load without importing the kernel."""
    if isinstance(value, tuple):
        items = tuple(map(_make_picklable, value))
        return dict(zip(value._fields, items)) if hasattr(value, "_fields") else items
    value = getattr(value, "value", value)
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def _format_compile_error(error: BaseException) -> str:
    """Triton chains one exception per device function, down to the offending line."""
    cause = f"\n{_format_compile_error(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__}: {error}{cause}"


def _read_resources(compiled: Any, target: str) -> dict[str, Any]:
    resources = (
        _read_nvidia_resources(compiled.asm)
        if target.startswith("sm_")
        else _read_amd_resources(compiled.asm["amdgcn"])
    )
    return {"warps": compiled.metadata.num_warps, "shared": compiled.metadata.shared, **resources}


def _parse_number(label: str, text: str) -> int:
    return int(re.findall(rf"{re.escape(label)}:\s*(\d+)", text)[0])


def _read_nvidia_resources(assembly: Any) -> dict[str, Any]:
    from fused_ntm.testing.triton_tools._triton import get_cuobjdump_path

    with tempfile.TemporaryDirectory() as directory:
        cubin_file = Path(directory, "kernel.cubin")
        cubin_file.write_bytes(assembly["cubin"])
        listing = subprocess.check_output(
            [get_cuobjdump_path(), "-res-usage", "-sass", cubin_file],
            stderr=subprocess.STDOUT,  # it warns about ELF formats
            text=True,
            env={**os.environ, "NVDISASM_PATH": os.path.dirname(get_cuobjdump_path())},
        )
    opcodes = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z]\w*)", listing, re.MULTILINE)
    return {
        "registers": _parse_number("REG", listing),
        "spills": _parse_number("STACK", listing) + _parse_number("LOCAL", listing),
        "instructions": len(opcodes) - opcodes.count("NOP"),
        "barriers": opcodes.count("BAR"),
        "tf32": re.search(r"mma\S*(\.|::)tf32", assembly["ptx"]) is not None,
    }


def _read_amd_resources(listing: str) -> dict[str, Any]:
    opcodes = re.findall(r"^\t((?:[sv]|ds|global|buffer|flat|scratch)_\w+)", listing, re.MULTILINE)
    return {
        "registers": _parse_number(".vgpr_count", listing),
        "spills": _parse_number(".private_segment_fixed_size", listing),
        "instructions": len(opcodes) - opcodes.count("s_nop"),
        "barriers": opcodes.count("s_barrier"),
        "tf32": any("xf32" in opcode for opcode in opcodes),
    }
