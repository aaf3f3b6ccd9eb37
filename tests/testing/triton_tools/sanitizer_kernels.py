"""Small kernels for the sanitizer. With ``is_faulty``, each violates exactly one rule."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


@triton.jit
def load_masked(pointer, index, size, is_faulty: tl.constexpr):
    return tl.load(pointer + index, index < size + is_faulty, other=0.0)


@triton.jit
def load_past_end(source, out, size, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    tl.store(out + index, load_masked(source, index, size, is_faulty), index < size)


@triton.jit
def store_before_start(out, is_faulty: tl.constexpr):
    tl.store(out + tl.arange(0, 8) - is_faulty, 1.0)


@triton.jit
def ignore_stride(source, stride, out, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    tl.store(out + index, tl.load(source + index * (1 if is_faulty else stride)))


@triton.jit
def overflow_offsets(out, stride, is_faulty: tl.constexpr):
    index = tl.arange(0, 4)
    tl.store(out + (index if is_faulty else index.to(tl.int64)) * stride, 1, index < 3)


class AdjacentViews(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@triton.jit
def store_into_adjacent_view(pairs, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    tl.store(pairs[0].left + index + 8 * is_faulty, 1.0)


@triton.jit
def gather_before_start(data, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    values = tl.gather(tl.load(data + index), (index - 1 + (0 if is_faulty else 8)) % 8, 0)
    tl.debug_barrier()
    tl.store(data + index, values)


@triton.jit
def reverse_through_scratch(source, scratch, out, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    tl.store(scratch + index, tl.load(source + index))
    if not is_faulty:
        tl.debug_barrier()
    tl.store(out + index, tl.load(scratch + 7 - index))


@triton.jit
def reverse_in_place(data, alias, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    values = tl.load(data + 7 - index)
    if not is_faulty:
        tl.debug_barrier()
    tl.store(alias + index, values)


@triton.jit
def store_twice(out, is_faulty: tl.constexpr):
    tl.store(out + tl.arange(0, 8), 0.0)
    if not is_faulty:
        tl.debug_barrier()
    tl.store(out + 3, 1.0)


@triton.jit
def store_from_two_lanes(out, is_faulty: tl.constexpr):
    index = tl.arange(0, 16)
    tl.store(out + index // 2, (index if is_faulty else index // 2).to(tl.float32))


@triton.jit
def accumulate_across_programs(total, is_faulty: tl.constexpr):
    if is_faulty:
        tl.store(total, tl.load(total) + 1.0)
    else:
        tl.atomic_add(total, 1.0)


@triton.jit
def overwrite_other_program_input(data, is_faulty: tl.constexpr):
    program = tl.program_id(0)
    value = tl.load(data + program + is_faulty)
    tl.debug_barrier()
    tl.store(data + program, value)


@triton.jit
def increment_output(out):
    index = tl.arange(0, 512)
    tl.store(out + index, tl.load(out + index) + 1)


@triton.jit
def sum_masked_lanes(source, out, size, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    values = tl.load(source + index, index < size)
    tl.store(out, tl.sum(values if is_faulty else tl.where(index < size, values, 0.0)))


@triton.jit
def exponentiate_masked_lanes(source, out, size, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    values = tl.load(source + index, index < size, None if is_faulty else float("-inf"))
    tl.store(out, tl.sum(tl.exp(values)))


@triton.jit
def upcast_masked_lanes(source, out, size, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    tl.store(out, tl.sum(tl.load(source + index, index < size, None if is_faulty else 0).to(tl.float32)))


@triton.jit
def reduce_max_of_masked_lanes(source, out, is_faulty: tl.constexpr):
    rows, columns = tl.arange(0, 4), tl.arange(0, 4)[None, :]
    mask = (rows[:, None] < 2) & (columns < 4 - is_faulty)  # fully masked rows are never stored
    tl.store(out + rows, tl.max(tl.load(source + 4 * rows[:, None] + columns, mask), 1), rows < 2)


@triton.jit
def add_masked_lanes_atomically(source, out, size, is_faulty: tl.constexpr):
    index = tl.arange(0, 8)
    tl.atomic_add(out, tl.sum(tl.load(source + index, index < size, None if is_faulty else 0)))


@triton.jit
def increment_uninitialized_counter(count, is_faulty: tl.constexpr):
    if not is_faulty:
        tl.atomic_xchg(count, 0)
    tl.atomic_add(count, 1)
    tl.atomic_cas(count, 1, 2)


@triton.jit
def store_computed_nan(out):
    tl.store(out + tl.arange(0, 8), tl.log(tl.full((8,), -1, tl.float32)).to(tl.bfloat16))


@triton.jit
def skip_last_block(out, block_count, is_faulty: tl.constexpr):
    for block in range(block_count - is_faulty):
        tl.store(out + block * 4 + tl.arange(0, 4), 1.0)


@triton.autotune([triton.Config({"block": 8}), triton.Config({"block": 16})], key=[])
@triton.jit
def fill_autotuned(out, is_faulty: tl.constexpr, block: tl.constexpr):
    index = tl.arange(0, block)
    tl.store(out + index, 1.0, index < 8 + is_faulty)


@triton.autotune([triton.Config({"block": size}) for size in (8, 4, 16)], key=[])
@triton.jit
def fill_and_count_autotuned(out, count, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + index, 1.0, index < 8)
    if tl.program_id(0) == 0:
        tl.atomic_add(count, 1)


@triton.jit
def load_through_descriptor(source, out, is_faulty: tl.constexpr):
    block = tl.make_tensor_descriptor(source, [2 + is_faulty, 4], [4, 1], [4, 4]).load([0, 0])
    tl.store(out + tl.arange(0, 4), tl.sum(block, 0))


@triton.jit
def double_small_tile(data):
    index = tl.arange(0, 8)
    tl.store(data + index, 2 * tl.load(data + index))


def launch_kernels(is_faulty):
    source = torch.arange(8.0)
    load_past_end[(1,)](source[:5], torch.empty(5), 5, is_faulty)
    store_before_start[(1,)](torch.empty(8), is_faulty)
    ignore_stride[(1,)](torch.zeros(8, 3)[:, 0], 3, torch.empty(8), is_faulty)
    overflow_offsets[(1,)](torch.empty(2**31 + 1, dtype=torch.int8)[:: 2**30], 2**30, is_faulty)
    store_into_adjacent_view[(1,)]((AdjacentViews(*torch.zeros(16).chunk(2)),), is_faulty)
    gather_before_start[(1,)](torch.zeros(8), is_faulty)
    reverse_through_scratch[(1,)](source, torch.empty(8), torch.empty(8), is_faulty)
    reverse_in_place[(1,)](source, source.view(2, 4), is_faulty)
    store_twice[(1,)](torch.empty(8), is_faulty)
    store_from_two_lanes[(1,)](torch.empty(8), is_faulty)
    accumulate_across_programs[(2,)](torch.zeros(1), is_faulty)
    overwrite_other_program_input[(2,)](torch.zeros(3), is_faulty)
    for dtype in (torch.float16, torch.float64, torch.int32):
        out = source.new_empty(512, dtype=dtype)
        increment_output[(1,)](out if is_faulty else out.zero_())
    sum_masked_lanes[(1,)](source, torch.zeros(1), 5, is_faulty)
    exponentiate_masked_lanes[(1,)](source, torch.zeros(1), 5, is_faulty)
    upcast_masked_lanes[(1,)](source.half(), torch.zeros(1), 5, is_faulty)
    reduce_max_of_masked_lanes[(1,)](source, torch.zeros(2), is_faulty)
    add_masked_lanes_atomically[(1,)](source, torch.zeros(1), 5, is_faulty)
    increment_uninitialized_counter[(1,)](torch.empty(1, dtype=torch.int32), is_faulty)
    store_computed_nan[(1,)](torch.empty(8, dtype=torch.bfloat16))
    fill_autotuned[(1,)](torch.empty(8), is_faulty)
    load_through_descriptor[(1,)](source.view(2, 4), torch.empty(4), is_faulty)
    double_small_tile[(1,)](torch.full((8,), torch.nan))
    out = torch.empty(12)
    skip_last_block[(1,)](out, 3, is_faulty)
    return {"out": out}


def launch_valid_kernels():
    return launch_kernels(0)


def launch_faulty_kernels():
    return launch_kernels(1)


def launch_with_grid_too_small_for_one_config():
    for grid in (lambda config: (triton.cdiv(8, config["block"]),), (1,)):
        out, count = torch.empty(8), torch.zeros(1, dtype=torch.int32)
        fill_and_count_autotuned[grid](out, count)
        assert count == 1
        yield out


def launch_small_update_then_raise():
    double_small_tile[(1,)](torch.zeros(8))
    increment_output[(1,)](torch.zeros(512))
    yield torch.empty(3, dtype=torch.bfloat16)
    raise ArithmeticError("launcher error")
