"""The GEMMs around a recurrent layer's time loop.

cuBLAS computes them where it can. But its float32 precision follows torch's process-wide matmul flag, while
a layer's follows cuDNN's flag, and it cannot add a bias to a float32 result of 16-bit operands in one pass.
"""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fused_ntm_kernels.gpu.primitives.numerics import INTERPRETED, round_operand
from fused_ntm_kernels.gpu.rnn.config import get_precision
from fused_ntm_kernels.gpu.runtime.device import get_device_info, get_target
from fused_ntm_kernels.gpu.runtime.launch import launch_kernel

BLOCK_M, BLOCK_N = tl.constexpr(128), tl.constexpr(64)
MIN_TOKENS_PER_SPLIT = 256


@triton.jit
def _assume_aligned(value: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Triton by itself vectorizes only for multiples of 16. A value of 1 arrives as a constant."""
    return value if INTERPRETED or not isinstance(value, tl.tensor) else value // ALIGNMENT * ALIGNMENT


@triton.jit(do_not_specialize=["num_tokens"])
def rnn_matmul_kernel(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    bias: tl.tensor,
    num_tokens: tl.tensor,
    sizes: tl.tuple,
    ALIGNMENT: tl.constexpr,
    SUMS_TOKENS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """``left`` is [num_tokens, feature_count], or with ``SUMS_TOKENS`` its transpose.

    ``sizes`` are feature_count, the columns of ``out``, and both strides of each operand. Each is 1 or a
    multiple of ``ALIGNMENT``. Grid axis 1 is split-K, and ``out`` has a matrix for each split.
    """
    DTYPE: tl.constexpr = left.dtype.element_ty
    # Unaligned loads are scalar, and would spill with a larger tile.
    BLOCK_K: tl.constexpr = 16 if ALIGNMENT < 4 else 1024 // DTYPE.primitive_bitwidth
    feature_count, column_count, left_stride_m, left_stride_k, right_stride_k, right_stride_n = [
        _assume_aligned(size, ALIGNMENT) for size in sizes
    ]
    row_count, k_size = (feature_count, num_tokens) if SUMS_TOKENS else (num_tokens, feature_count)
    column_tile_count = tl.cdiv(column_count, BLOCK_N)
    rows = (tl.program_id(0) // column_tile_count).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = (tl.program_id(0) % column_tile_count).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(k_size, BLOCK_K), tl.num_programs(1)):
        k_offsets = tl.cast(tile, tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)
        left_mask = (rows < row_count) & (k_offsets[None, :] < k_size)
        right_mask = (k_offsets[:, None] < k_size) & (columns < column_count)
        left_tile = tl.load(left + rows * left_stride_m + k_offsets[None, :] * left_stride_k, left_mask, 0)
        right_tile = tl.load(
            right + k_offsets[:, None] * right_stride_k + columns * right_stride_n, right_mask, 0
        )
        left_tile = round_operand(left_tile, DTYPE, PRECISION)
        right_tile = round_operand(right_tile, DTYPE, PRECISION)
        total = tl.dot(left_tile, right_tile, total, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + columns, columns < column_count, 0).to(tl.float32)
    pointers = out + (tl.program_id(1).to(tl.int64) * row_count + rows) * column_count + columns
    tl.store(pointers, total, (rows < row_count) & (columns < column_count))


def _select_precision(dtype: torch.dtype, upcasts_output: bool) -> str | None:
    """The kernel's ``PRECISION``, or None if cuBLAS computes this GEMM at the required precision."""
    if dtype != torch.float32:
        return "ieee" if upcasts_output else None
    is_tf32 = get_precision(dtype) == "tf32" and getattr(get_target(), "backend", "") != "hip"
    if is_tf32 == (torch.backends.cuda.matmul.fp32_precision == "tf32"):
        return None
    return "tf32" if is_tf32 else "ieee"


@lru_cache(maxsize=256)
def _count_tiles(shape: torch.Size) -> int:
    return triton.cdiv(shape[0], BLOCK_M.value) * triton.cdiv(shape[1], BLOCK_N.value)


@lru_cache(maxsize=256)
def _get_alignment(sizes: tuple[int, ...]) -> int:
    return math.gcd(8, *[size for size in sizes if size != 1])


def rnn_matmul(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """``out`` [R, n] = ``left`` [R, k] @ ``right`` [k, n] + ``bias`` [n]. See `Kernels.rnn_matmul`."""
    precision = _select_precision(left.dtype, out.dtype != left.dtype)
    if precision is not None:
        num_tokens, feature_count = left.shape
        sizes = feature_count, out.shape[1], *left.stride(), *right.stride()
        arguments = out, left, right, bias if bias is None else bias.contiguous(), num_tokens, sizes
        launch_kernel(
            rnn_matmul_kernel,
            (_count_tiles(out.shape), 1),
            *arguments,
            _get_alignment(sizes),
            False,
            precision,
        )
    elif bias is None:  # autocast does not apply to calls with `out=`
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)


def rnn_weight_matmul(grad: Tensor, input: Tensor, out: Tensor) -> None:
    """``out`` [m, n] = the transpose of ``grad`` [R, m] @ ``input`` [R, n]."""
    precision = _select_precision(grad.dtype, False)
    if precision is None:
        torch.mm(grad.t(), input, out=out)
        return
    num_tokens, tile_count, sm_count = (
        grad.shape[0],
        _count_tiles(out.shape),
        get_device_info(out.device).sm_count,
    )
    split_count = max(1, min(2 * sm_count // tile_count, num_tokens // MIN_TOKENS_PER_SPLIT))
    partial_sums = out if split_count == 1 else out.new_empty((split_count, *out.shape))
    sizes = *out.shape, *grad.stride()[::-1], *input.stride()
    arguments = partial_sums, grad, input, None, num_tokens, sizes, _get_alignment(sizes), True, precision
    launch_kernel(rnn_matmul_kernel, (tile_count, split_count), *arguments)
    if split_count > 1:
        torch.sum(partial_sums, 0, out=out)
