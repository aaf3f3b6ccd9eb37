"""The properties of the CPU and of the process that compilation and launches depend on."""

import os
import platform
from pathlib import Path

import numba

from fused_ntm_kernels.cpu.runtime.jit import get_target_features

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels cannot run without Numba's compiler")

FEATURES = get_target_features()
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
CHECKS_BOUNDS = bool(numba.config.BOUNDSCHECK)

# AVX-512 has 32 registers of 64 bytes. AVX2 has 16 of 32 bytes, and so has NEON, in pairs.
VECTOR_BYTES = 64 if "+avx512f" in FEATURES else 32
# The accumulators of a matmul tile, TILE_ROWS × PANEL_VECTORS, fill three quarters of the registers.
PANEL_VECTORS = VECTOR_BYTES // 16
TILE_ROWS = 6

_PF_FORKNOEXEC = 0x40  # Linux's flag for a process that has not called exec since its fork
_FLAGS_INDEX = 6  # among the fields of /proc/self/stat that follow the command name


def _read_fork_flag() -> bool:
    """Detects a fork that precedes this module's import. Only Linux has the flag, and GNU OpenMP."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[_FLAGS_INDEX]) & _PF_FORKNOEXEC)


def _record_fork() -> None:
    global is_forked
    is_forked = True


is_forked = _read_fork_flag()  # in a forked process, GNU OpenMP deadlocks waiting for the parent's threads
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
