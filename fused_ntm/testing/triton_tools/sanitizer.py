"""Detects out-of-bounds accesses, races and uninitialized memory in Triton kernels, without a GPU."""

import inspect
import linecache
import os
from collections.abc import Generator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from fused_ntm._torch import list_named_tensors
from fused_ntm.testing import _subprocess


@dataclass(frozen=True)
class Finding:
    """A violation of one rule at one line of a kernel. Duplicates are omitted."""

    rule: str
    kernel: str
    argument: str  # such as `saved.gates` or `weights[0]`
    detail: str
    stack: tuple[tuple[str, int], ...] = ()  # (file, line) of the access, innermost frame first
    other_stack: tuple[tuple[str, int], ...] = ()  # of the conflicting access

    @property
    def source(self) -> str:
        """The offending line."""
        return linecache.getline(*self.stack[0]).strip() if self.stack else ""

    def __str__(self) -> str:
        lines = [f"{self.rule}: {', '.join(filter(None, (self.kernel, self.argument)))}: {self.detail}"]
        for label, stack in (("at", self.stack), ("after", self.other_stack)):
            for depth, (file, line) in enumerate(stack):
                lines.append(
                    f"  {'  from' if depth else label} {file}:{line}: {linecache.getline(file, line).strip()}"
                )
        return "\n".join(lines)


@dataclass(frozen=True)
class SanitizerReport:
    findings: tuple[Finding, ...]
    launches: dict[str, int]  # by kernel
    error: str | None  # the traceback, if the function raised

    @property
    def passed(self) -> bool:
        """Whether kernels ran without a finding or an exception."""
        return bool(self.launches) and not self.findings and self.error is None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        summary = f"launches: {sum(self.launches.values())}, findings: {len(self.findings)}"
        return "\n".join([*map(str, self.findings), *filter(None, [self.error]), summary])


def is_interpreter_enabled() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton") is not None


def prepare_interpreter() -> None:
    """Under ``TRITON_INTERPRET=1``, patch this process's interpreter to match a GPU; else do nothing.

    The patched interpreter rounds to bfloat16 instead of truncating, runs Triton 3.6 on NumPy 2.4,
    interleaves the programs of a cooperative launch, runs libdevice's common functions and an autotuned
    kernel's first configuration, and is faster. `check_op` and `sanitize` call this function.
    """
    if is_interpreter_enabled():
        from fused_ntm.testing.triton_tools import _triton

        _triton.prepare_interpreter()


def iterate_configs() -> Generator[dict[str, Any], None, None]:
    """Under the interpreter, an iteration per configuration of the autotuned kernels that the loop launches.

    Otherwise one, in which the autotuner chooses.
    """
    if is_interpreter_enabled():
        from fused_ntm.testing.triton_tools import _triton

        yield from _triton.iterate_configs()
    else:
        yield {}


def sanitize(entry: str, *, strict: bool = False) -> SanitizerReport:
    """Interpret the Triton kernels that a function launches, and check every access to memory.

    Args:
        entry: ``"module:function"``. The function takes no argument and runs in a subprocess.
            Tensors that it returns or yields are outputs, of which every element must be written.
        strict: Also require a barrier inside an in-place update of a tile with fewer elements than the
            program has threads. That is needed when the loaded value has a use besides the update.

    The rules, by `Finding.rule`:

    - ``out-of-bounds``: outside the tensor that the pointer came from, or in the gaps of its view.
    - ``race``: one program writes an element that another accesses, except by atomics and volatile loads.
    - ``load-after-store``, ``store-after-load``, ``store-after-store``: two threads of one program
      may access an element with no ``tl.debug_barrier()`` between them.
    - ``uninitialised``: a load or an atomic update of ``torch.empty`` memory that nothing has written.
    - ``undefined``: a stored float comes from the masked lanes of a load without ``other``.
    - ``unwritten``: an output still holds ``torch.empty`` memory.
    """
    _subprocess.check_entry(entry)
    return _subprocess.call_in_subprocess(
        _sanitize_in_process, entry, strict, environment={"TRITON_INTERPRET": "1"}
    )


def _sanitize_in_process(entry: str, strict: bool) -> SanitizerReport:
    from fused_ntm.testing import _poison
    from fused_ntm.testing.triton_tools import _triton, shadow_memory

    checker = shadow_memory.AccessChecker(strict)
    _triton.watch_interpreter(checker)
    unwritten: list[Finding] = []

    def run_entry() -> None:
        result = entry_function()
        for index, outputs in enumerate(result) if inspect.isgenerator(result) else [(None, result)]:
            prefix = "result" if index is None else f"result[{index}]"
            for name, tensor in list_named_tensors(prefix, outputs):
                if poison_count := _poison.count_poison(tensor):
                    detail = f"{poison_count} of {tensor.numel()} elements hold no defined value"
                    unwritten.append(Finding("unwritten", "", name, detail))

    with _poison.poison_allocations():
        entry_function = _subprocess.resolve_entry(entry)
        _, error = _subprocess.capture_traceback(run_entry)
    return SanitizerReport((*checker.findings.values(), *unwritten), checker.launches, error)
