"""The compile-time configuration of the NTM kernels, and the rule that selects the sequences per CTA.

Triton 3.6 takes a tuple from the configuration as an argument only by way of a local ``tl.constexpr``.
"""

from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch
import triton

from fused_ntm_kernels.gpu.primitives.tiling import Tiling, make_tiling
from fused_ntm_kernels.gpu.runtime.device import TRITON_VERSION, get_device_info, get_target
from fused_ntm_kernels.interface import (
    CHECKPOINT_INTERVAL,
    CellSpec,
    HeadColumns,
    NTMShape,
    get_checkpoint_size,
)

NUM_WARPS = 8
HOPPER, BLACKWELL = 90, 100  # compute capabilities
BLOCK_BATCH_SIZES = (1, 2, 8)  # the compiled variants, by the most sequences that a CTA can take
# A thread's rows in a tile of weights: more cover the L2 cache's latency, and fewer save registers.
MAX_ROWS_PER_THREAD, MIN_ROWS_PER_THREAD = 16, 8
LARGE_MATRIX_NUMEL = 1 << 17  # from which a thread takes MAX_ROWS_PER_THREAD
# Tiles of W_hh that a small NTM keeps in registers. With two, Triton 3.9 spills.
RESIDENT_TILES = 1 if TRITON_VERSION > (3, 7) else 2
_SMALL_MEMORY_NUMEL = 2560
_BUFFER_ALIGNMENT = 32  # in elements, of each buffer in a workspace
MAX_STATE_NUMEL = 1 << 30  # of one sequence's memory or head weights, whose loops count in 32 bits
_VECTOR_TILE_BYTES = 16 * 32 * NUM_WARPS  # one 16-byte access per thread
_MAX_TILE_ROWS = 128  # beyond, Triton gives a matmul's input another layout, and converts it


class MatmulConfig(NamedTuple):
    """``[sequences, input_size] @ [input_size, output_size]``, with contiguous weights."""

    input_size: int
    output_size: int
    block_inputs: int  # rows that the warps take in parallel: the number of partial sums of each output
    block_outputs: int
    tile_rows: int  # of the weights, whose loads are in flight together
    tail_rows: int  # in the last tile, if `tile_rows` does not divide `input_size`
    resident_tiles: int = 0  # tiles that stay in registers for all steps


class Matmuls(NamedTuple):
    """The matmuls of one step, named after their weights."""

    reads: MatmulConfig  # the first layer's columns for the reads
    hidden: MatmulConfig  # W_hh, and W_ih of the other layers
    heads: MatmulConfig


class ForwardWorkspace(NamedTuple):
    """The offset of each buffer in one CTA's workspace. S is ``block_batch``."""

    input_sums: int  # partial sums of the gates
    hidden_sums: int  # those of W_hh·h, with `cell.has_separate_hidden_gates`
    head_sums: int
    hidden: int  # [S, L, U] the outputs of a controller that is not recurrent
    parameters: int  # S · C activated head parameters, in the order of `get_head_views`
    shift_weights: int  # [S, H, shifts]
    logits: int  # [S, H, N]
    weights: int  # [S, H, N] the new head weights, when there is no history
    size: int


class BackwardWorkspace(NamedTuple):
    """The same for backward. Recomputed values have K *slots*: S for each step since a checkpoint."""

    memory: int  # [K, N, M] before the step's write
    parameters: int  # K · C
    shift_weights: int  # [K, H, shifts]
    content_weights: int  # [K, H, N], which overwrite their logits
    shifted_weights: int  # [K, H, N]
    previous_weights: int  # [K, H, N]
    size: int


class GradientWorkspace(NamedTuple):
    """The offsets of the gradients that the stages of a backward step exchange, after the slots."""

    weights: int  # [S, H, N] through reading and writing
    shifted: int  # [S, H, N]
    logits: int  # [S, H, N]
    shift_weights: int  # [S, H, shifts]
    parameters: int  # S · C
    output_sums: int  # partial sums for a layer's output, from the layer or the heads above it
    hidden_sums: int  # the same for its previous hidden state
    read_sums: int
    size: int


class NTMConfig(NamedTuple):
    """The ``CONFIG`` of both kernels."""

    block_batch: int  # the most sequences that a CTA can take
    cell: CellSpec
    num_layers: int
    hidden_size: int
    checkpoint_interval: int
    checkpoint_size: int
    state_sizes: tuple[int, ...]  # see `get_state_sizes`
    columns: HeadColumns
    block_features: int  # columns in a [block_batch, *] tile of a pointwise stage, at most
    disable_licm: bool  # in all but the smallest kernels, what is hoisted out of the time loop spills
    addressing: Tiling  # of one sequence with all heads; `streamed` unless the memory stays in registers
    reading: Tiling
    writing: Tiling
    location: Tiling  # its heads are those of consecutive sequences
    recomputed_location: Tiling  # its heads are those of consecutive slots
    forward_matmuls: Matmuls
    backward_matmuls: Matmuls
    forward: ForwardWorkspace
    backward: BackwardWorkspace
    gradients: GradientWorkspace


def select_sequences_per_cta(shape: NTMShape, batch_size: int, sm_count: int) -> int:
    """The smallest count that minimizes the number of waves of CTAs, with one CTA per SM.

    Sequences in one CTA share the loads of the weights but not the passes over the memory, so an NTM whose
    time is dominated by those passes gets a CTA for each sequence.
    """
    memory_dominates = shape.num_heads * shape.num_memory_rows * shape.memory_width > shape.weights_per_step
    if batch_size <= sm_count or memory_dominates:
        return 1
    wave_count = triton.cdiv(batch_size, sm_count * BLOCK_BATCH_SIZES[-1])
    return triton.cdiv(batch_size, sm_count * wave_count)


@lru_cache(maxsize=256)
def _partition_batch(
    shape: NTMShape, batch_size: int, sm_count: int, sequences_per_cta: int | None
) -> tuple[int, int]:
    if sequences_per_cta is None:
        sequences_per_cta = select_sequences_per_cta(shape, batch_size, sm_count)
    return sequences_per_cta, triton.cdiv(batch_size, max(1, sequences_per_cta))  # `make_config` rejects 0


def partition_batch(
    shape: NTMShape, batch_size: int, device: torch.device, sequences_per_cta: int | None
) -> tuple[int, int]:
    """The sequences per CTA, by `select_sequences_per_cta` if None, and the number of CTAs."""
    return _partition_batch(shape, batch_size, get_device_info(device).sm_count, sequences_per_cta)


def get_state_sizes(shape: NTMShape) -> tuple[int, ...]:
    """The elements for one sequence in each tensor of `NTMKernelState` that this controller has."""
    return (
        shape.num_memory_rows * shape.memory_width,
        shape.num_heads * shape.num_memory_rows,
        shape.num_read_heads * shape.memory_width,
        *[shape.num_layers * shape.hidden_size] * shape.cell.state_count,
    )


def _make_matmul(
    input_size: int, output_size: int, max_input_size: int, tile_numel: int, block_batch: int
) -> MatmulConfig:
    """Matmuls with equal ``output_size`` and ``max_input_size`` have partial sums of equal shape."""
    block_outputs = min(max(32, triton.next_power_of_2(output_size)), tile_numel)
    block_inputs = min(triton.next_power_of_2(max_input_size), tile_numel // block_outputs)
    is_large = block_batch == 1 and input_size * output_size >= LARGE_MATRIX_NUMEL
    tile_rows = min(block_inputs * (MAX_ROWS_PER_THREAD if is_large else MIN_ROWS_PER_THREAD), _MAX_TILE_ROWS)
    remainder = input_size % tile_rows
    tail_rows = max(block_inputs, triton.next_power_of_2(remainder)) if remainder else 0
    return MatmulConfig(
        input_size=input_size,
        output_size=output_size,
        block_inputs=block_inputs,
        block_outputs=block_outputs,
        tile_rows=tile_rows,
        tail_rows=tail_rows,
    )


def _make_matmuls(shape: NTMShape, tile_numel: int, block_batch: int) -> tuple[Matmuls, Matmuls]:
    """The matmuls of the forward kernel, and those of the backward kernel."""
    make_matmul = partial(_make_matmul, tile_numel=tile_numel, block_batch=block_batch)
    hidden_size, gate_size = shape.hidden_size, shape.cell.gate_count * shape.hidden_size
    read_size, head_size = shape.num_read_heads * shape.memory_width, shape.head_parameter_count
    gate_inputs = max(read_size, hidden_size)  # a layer's two matmuls share an accumulator
    output_inputs = max(gate_size, head_size)  # those into a layer's output share a buffer
    forward = Matmuls(
        reads=make_matmul(input_size=read_size, output_size=gate_size, max_input_size=gate_inputs),
        hidden=make_matmul(input_size=hidden_size, output_size=gate_size, max_input_size=gate_inputs),
        heads=make_matmul(input_size=hidden_size, output_size=head_size, max_input_size=hidden_size),
    )
    backward = Matmuls(
        reads=make_matmul(input_size=gate_size, output_size=read_size, max_input_size=gate_size),
        hidden=make_matmul(input_size=gate_size, output_size=hidden_size, max_input_size=output_inputs),
        heads=make_matmul(input_size=head_size, output_size=hidden_size, max_input_size=output_inputs),
    )
    return forward, backward


def _add_resident_tiles(matmuls: Matmuls) -> Matmuls:
    """Keeps the first tiles of W_hh in registers, so that the other weights fit Hopper's L1 cache."""
    hidden = matmuls.hidden
    if (
        hidden.output_size > hidden.block_outputs
        or hidden.input_size * hidden.output_size >= LARGE_MATRIX_NUMEL
    ):
        return matmuls
    tile_count = min(RESIDENT_TILES, hidden.input_size // hidden.tile_rows)
    return matmuls._replace(hidden=hidden._replace(resident_tiles=tile_count))


def _make_location_tiling(addressing: Tiling, head_count: int, tile_numel: int) -> Tiling:
    """For ``head_count`` heads of consecutive slots. With a warp for each head, no sum needs a barrier."""
    max_heads = max(1, tile_numel // max(addressing.block_weights, addressing.block_shifts))
    # Padding stops at one access per thread.
    min_heads = min(NUM_WARPS, tile_numel // addressing.block_weights)
    return addressing.replace_heads(min(max(triton.next_power_of_2(head_count), min_heads), max_heads))


def _get_partial_size(matmul: MatmulConfig) -> int:
    return matmul.block_inputs * matmul.output_size


def _make_offsets(copy_count: int, **sizes: int) -> dict[str, int]:
    """The offsets of consecutive buffers of ``copy_count * size`` elements, and their total as ``size``."""
    padded_sizes = [
        triton.cdiv(copy_count * size, _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT for size in sizes.values()
    ]
    return dict(zip([*sizes, "size"], accumulate(padded_sizes, initial=0)))


def make_config(dtype: torch.dtype, shape: NTMShape, sequences_per_cta: int) -> NTMConfig:
    """The configuration of the smallest variant that takes ``sequences_per_cta``, for the current GPU."""
    target = get_target()
    return _make_config(dtype, shape, sequences_per_cta, HOPPER if target is None else target.arch)


@cache
def _make_config(dtype: torch.dtype, shape: NTMShape, sequences_per_cta: int, arch: int | str) -> NTMConfig:
    num_heads, state_sizes = shape.num_heads, get_state_sizes(shape)
    memory_size, weight_size = state_sizes[:2]
    if max(memory_size, weight_size) > MAX_STATE_NUMEL:
        raise ValueError(
            f"the triton backend takes at most {MAX_STATE_NUMEL:,} elements in one sequence's memory or "
            f"head weights, got N = {shape.num_memory_rows}, M = {shape.memory_width} and H = {num_heads}"
        )
    if not 1 <= sequences_per_cta <= BLOCK_BATCH_SIZES[-1]:
        raise ValueError(
            f"sequences_per_cta must be from 1 to {BLOCK_BATCH_SIZES[-1]}, got {sequences_per_cta}"
        )
    block_batch = min(size for size in BLOCK_BATCH_SIZES if size >= sequences_per_cta)
    tile_numel, slot_count = _VECTOR_TILE_BYTES // dtype.itemsize, CHECKPOINT_INTERVAL * block_batch
    addressing = make_tiling(dtype, shape.num_memory_rows, shape.memory_width, num_heads, shape.num_shifts)
    # The same code takes more registers from Blackwell on, where the widest kernels would spill.
    saves_registers = isinstance(arch, int) and arch >= BLACKWELL
    streamed = addressing.streamed or block_batch > 1 or (saves_registers and num_heads > 2)
    addressing = addressing._replace(streamed=streamed)
    feature_numel = min(tile_numel, 512) if saves_registers and block_batch > 2 else tile_numel
    is_small = block_batch == shape.num_layers == 1 and num_heads == 2 and memory_size <= _SMALL_MEMORY_NUMEL
    has_resident_tiles = is_small and arch == HOPPER and shape.cell.is_recurrent and dtype == torch.float32
    forward, backward = _make_matmuls(shape, tile_numel, block_batch)
    if has_resident_tiles:
        forward, backward = _add_resident_tiles(forward), _add_resident_tiles(backward)

    shift_size = num_heads * shape.num_shifts
    forward_offsets = _make_offsets(
        block_batch,
        input_sums=_get_partial_size(forward.reads),
        hidden_sums=_get_partial_size(forward.hidden),
        head_sums=_get_partial_size(forward.heads),
        hidden=shape.num_layers * shape.hidden_size,
        parameters=shape.head_parameter_count,
        shift_weights=shift_size,
        logits=weight_size,
        weights=weight_size,
    )
    backward_offsets = _make_offsets(
        slot_count,
        memory=memory_size,
        parameters=shape.head_parameter_count,
        shift_weights=shift_size,
        content_weights=weight_size,
        shifted_weights=weight_size,
        previous_weights=weight_size,
    )
    gradient_offsets = _make_offsets(
        block_batch,
        weights=weight_size,
        shifted=weight_size,
        logits=weight_size,
        shift_weights=shift_size,
        parameters=shape.head_parameter_count,
        output_sums=_get_partial_size(backward.heads),
        hidden_sums=_get_partial_size(backward.hidden),
        read_sums=_get_partial_size(backward.reads),
    )
    return NTMConfig(
        block_batch=block_batch,
        cell=shape.cell,
        num_layers=shape.num_layers,
        hidden_size=shape.hidden_size,
        checkpoint_interval=CHECKPOINT_INTERVAL,
        checkpoint_size=get_checkpoint_size(shape.num_memory_rows, shape.memory_width),
        state_sizes=state_sizes,
        columns=shape.head_columns,
        block_features=feature_numel // block_batch,
        disable_licm=not is_small or shape.cell.is_recurrent,
        addressing=addressing,
        reading=addressing.replace_heads(shape.num_read_heads),
        writing=addressing.replace_heads(shape.num_write_heads),
        location=_make_location_tiling(addressing, block_batch * num_heads, tile_numel),
        recomputed_location=_make_location_tiling(addressing, slot_count * num_heads, tile_numel),
        forward_matmuls=forward,
        backward_matmuls=backward,
        forward=ForwardWorkspace(**forward_offsets),
        backward=BackwardWorkspace(**backward_offsets),
        gradients=GradientWorkspace(**gradient_offsets),
    )
