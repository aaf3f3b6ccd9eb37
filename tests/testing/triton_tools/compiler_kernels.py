"""Small kernels for the compile report, each with one resource cost or fault."""

import torch
import triton
import triton.language as tl


@triton.jit
def matmul_kernel(left, right, out, K: tl.constexpr, precision: tl.constexpr):
    offsets_mn, offsets_k = tl.arange(0, 32), tl.arange(0, K)
    left_tile = tl.load(left + offsets_mn[:, None] * K + offsets_k[None, :])
    right_tile = tl.load(right + offsets_k[:, None] * 32 + offsets_mn[None, :])
    tl.store(
        out + offsets_mn[:, None] * 32 + offsets_mn[None, :],
        tl.dot(left_tile, right_tile, input_precision=precision),
    )


@triton.jit
def copy_kernel(pair, HAS_BARRIER: tl.constexpr):
    index = tl.arange(0, 128)
    values = tl.load(pair[0] + index)
    if HAS_BARRIER:
        tl.debug_barrier()
    tl.store(pair[1] + index, values)


@triton.jit
def spill_registers_kernel(data, size: tl.constexpr):
    index = tl.arange(0, size)
    values = tl.load(data + index)
    tl.store(data + index, values - tl.sum(values))


@triton.jit
def exceed_shared_memory_kernel(data, indices, size: tl.constexpr):
    offsets = tl.arange(0, 32)
    tl.store(data + offsets, tl.gather(tl.load(data + tl.arange(0, size)), tl.load(indices + offsets), 0))


@triton.jit
def change_dtype_in_loop_kernel(data, steps):
    total = 0
    for step in range(steps):
        total += tl.load(data + step)
    tl.store(data, total)


def launch_valid_kernels():
    data = torch.zeros(1024)
    for precision in ("ieee", "tf32"):
        matmul_kernel[(1,)](data, data, data, 16, precision)
    for has_barrier in (False, True, True):
        copy_kernel[(1,)]((data, data.half()), HAS_BARRIER=has_barrier)


def launch_faulty_kernels():
    warp_size = triton.runtime.driver.active.get_current_target().warp_size
    data = torch.zeros(16384, dtype=torch.float64)
    spill_registers_kernel[(1,)](data, 256 * warp_size, num_warps=1)
    exceed_shared_memory_kernel[(1,)](data, torch.zeros(32, dtype=torch.int32), 16384, num_warps=16)
    change_dtype_in_loop_kernel[(1,)](data, 3)
