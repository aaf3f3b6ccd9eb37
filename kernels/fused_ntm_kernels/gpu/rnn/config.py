"""The launch configurations of the LSTM and GRU kernels."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
import triton

from fused_ntm_kernels.interface import CELLS, CellSpec

CELL_NAMES = "LSTM", "GRU"  # the layers that are tuned against cuDNN, as `torch.nn` names them
# The precisions of a layer's matmuls. "float32" is IEEE accuracy, and "tf32" is float32 data on tensor cores.
DTYPES = {
    "tf32": torch.float32,
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float64": torch.float64,
}
MAX_HIDDEN_SIZES = {"tf32": 512, "float32": 512, "float16": 1024, "bfloat16": 1024}  # of a partitioned layer

# Kernel variants. The first three are persistent: W_hh stays in registers for the whole sequence.
LOCAL = "local"  # one program has all units of one sequence, and uses no tensor cores
ALL_GATHER = "all-gather"  # programs exchange the matmul's input, unless one has all units
REDUCE_SCATTER = "reduce-scatter"  # backward only: programs exchange partial sums of the matmul's output
STREAMED = "streamed"  # one launch, which reads the weights at every step
STEPWISE = "stepwise"  # one launch per step

MAX_LOCAL_UNITS = {2: 128, 4: 64, 8: 32}  # by the bytes of a weight
# An SM reads about 64 bytes of L2 a cycle. Beyond this, a step costs one program as much as a launch does.
MAX_STREAMED_BYTES = 1 << 20
# The 255 registers of a thread hold its part of the weights, and the words that it receives in a step.
MAX_WEIGHT_REGISTERS, MAX_WORD_REGISTERS = 128, 32
MAX_BLOCK_BATCH = 16
PERSISTENT_GATE_COUNTS = (3, 4)  # the all-gather tiles hold two pairs of gates; other cells are streamed
_REGISTER_BYTES = {"tf32": 4, "float32": 8, "float16": 2, "bfloat16": 2}  # per weight; 3xTF32 holds two terms
_CUDNN: Any = torch.backends.cudnn


class LayerKey(NamedTuple):
    """The key of a tuning table's entries."""

    cell: str  # one of CELL_NAMES
    precision: str  # a key of DTYPES
    hidden_size: int


class Partition(NamedTuple):
    """How a persistent kernel divides a layer. A group of programs shares ``block_batch`` sequences."""

    block_batch: int
    units_per_program: int
    num_warps: int = 8
    reduce_scatter: bool = False  # the variant of backward


@dataclass(frozen=True, kw_only=True)
class RNNConfig:
    """The compile-time configuration of a kernel."""

    cell: CellSpec
    hidden_size: int  # U
    output_size: int  # P
    stage_count: int  # of a step: 2 with a projection, which must wait for all units
    input_precision: str  # of `tl.dot`
    uses_tensor_cores: bool
    variant: str
    block_batch: int  # sequences in a program
    units_per_program: int
    group_size: int  # programs that share a block of sequences
    num_warps: int
    padded_size: int  # the power of two that a tile needs for U
    block_n: int = 0  # streamed: units in a tile
    block_k: int = 0  # streamed: the tile size along the matmul's reduction axis
    slot_size: int = 0  # words that a group exchanges in a step; 0 if it has one program


def get_precision(dtype: torch.dtype) -> str:
    """A key of DTYPES. Float32 follows cuDNN's TF32 flag, but Triton rejects TF32 on most AMD GPUs."""
    is_tf32 = dtype == torch.float32 and _CUDNN.rnn.fp32_precision == "tf32"
    return "tf32" if is_tf32 and not torch.version.hip else str(dtype).removeprefix("torch.")


def _get_cell(layer: LayerKey) -> CellSpec:
    return CELLS[layer.cell.lower()]


def _get_padded_size(hidden_size: int) -> int:
    return max(triton.next_power_of_2(hidden_size), 32)


def _get_values_per_word(layer: LayerKey) -> int:
    return 4 // DTYPES[layer.precision].itemsize


def is_valid_partition(layer: LayerKey, partition: Partition, sm_count: int) -> bool:
    """Whether both kernels fit the registers, and a group fits the GPU."""
    block_batch, unit_count, num_warps, reduce_scatter = partition
    if not all(type(size) is int and size > 0 and size.bit_count() == 1 for size in partition[:3]):
        return False
    padded_size, thread_count = _get_padded_size(layer.hidden_size), 32 * num_warps
    word_count = block_batch * padded_size * (1 if reduce_scatter else 4) // _get_values_per_word(layer)
    return (
        layer.cell in CELL_NAMES
        and _get_cell(layer).gate_count in PERSISTENT_GATE_COUNTS
        and layer.hidden_size <= MAX_HIDDEN_SIZES.get(layer.precision, 0)
        and num_warps in (4, 8)
        and block_batch <= MAX_BLOCK_BATCH
        and (16 <= unit_count < padded_size if reduce_scatter else 8 <= unit_count <= padded_size)
        and unit_count * padded_size * _REGISTER_BYTES[layer.precision] <= MAX_WEIGHT_REGISTERS * thread_count
        and word_count <= MAX_WORD_REGISTERS * thread_count
        and block_batch * unit_count <= 2 * thread_count
        and triton.cdiv(layer.hidden_size, unit_count) <= sm_count
    )


def list_candidates(layer: LayerKey, batch_size: int, sm_count: int) -> list[Partition]:
    """The partitions to time: for each group size and variant, the least ``block_batch`` for one wave."""
    padded_size = _get_padded_size(layer.hidden_size)
    candidates: list[Partition] = []
    for unit_count, reduce_scatter in product(dict.fromkeys((padded_size, 64, 32, 16, 8)), (False, True)):
        group_count = max(1, sm_count // triton.cdiv(layer.hidden_size, unit_count))
        block_batch = min(triton.next_power_of_2(triton.cdiv(batch_size, group_count)), MAX_BLOCK_BATCH)
        options = [
            Partition(
                block_batch=block_batch >> shift, units_per_program=unit_count, reduce_scatter=reduce_scatter
            )
            for shift in range(5)
        ]
        if unit_count > 8 or not candidates:
            candidates += [option for option in options if is_valid_partition(layer, option, sm_count)][:1]
    return candidates


@cache
def make_config(
    layer: LayerKey, projection_size: int, partition: Partition | None, is_backward: bool, is_amd: bool
) -> RNNConfig:
    """The configuration of ``partition``, or without one a configuration in which no program waits."""
    cell, hidden_size, item_size = _get_cell(layer), layer.hidden_size, DTYPES[layer.precision].itemsize
    output_size, padded_size = projection_size or hidden_size, _get_padded_size(hidden_size)
    is_tf32 = layer.precision == "tf32" and not is_amd
    uses_tensor_cores = item_size == 2 or is_tf32 or partition is not None
    float32_precision = "tf32x3" if partition and item_size == 4 else "ieee"

    def make_variant(variant: str, *, units_per_program: int, **sizes: int) -> RNNConfig:
        return RNNConfig(
            cell=cell,
            hidden_size=hidden_size,
            output_size=output_size,
            stage_count=2 if projection_size else 1,
            input_precision="tf32" if is_tf32 else float32_precision,
            uses_tensor_cores=uses_tensor_cores,
            variant=variant,
            units_per_program=units_per_program,
            group_size=triton.cdiv(hidden_size, units_per_program),
            padded_size=padded_size,
            **sizes,
        )

    fits_one_program = (
        not projection_size
        and padded_size <= MAX_LOCAL_UNITS[item_size]
        and cell.gate_count in PERSISTENT_GATE_COUNTS
    )
    if partition is None and fits_one_program and uses_tensor_cores and not is_amd:  # AMD's would spill
        partition = Partition(block_batch=256 // padded_size, units_per_program=padded_size)
    if partition is not None:
        units_per_program = min(partition.units_per_program, padded_size)
        has_exchange = units_per_program < padded_size
        is_reduce_scatter = is_backward and partition.reduce_scatter and has_exchange
        group_size = triton.cdiv(hidden_size, units_per_program)
        vector_count = group_size if is_reduce_scatter else 4 if is_backward else 1  # for each sequence
        slot_size = vector_count * partition.block_batch * padded_size // _get_values_per_word(layer)
        return make_variant(
            REDUCE_SCATTER if is_reduce_scatter else ALL_GATHER,
            block_batch=partition.block_batch,
            units_per_program=units_per_program,
            num_warps=partition.num_warps,
            slot_size=slot_size if has_exchange else 0,
        )
    if fits_one_program and not uses_tensor_cores:
        num_warps = max(padded_size * padded_size * item_size // 4096, 2)
        return make_variant(LOCAL, block_batch=1, units_per_program=padded_size, num_warps=num_warps)

    weight_bytes = (cell.gate_count + bool(projection_size)) * hidden_size * output_size * item_size
    if weight_bytes > MAX_STREAMED_BYTES:
        block_k = max(128 // item_size, 16)
        return make_variant(
            STEPWISE, block_batch=16, units_per_program=32, num_warps=4, block_n=32, block_k=block_k
        )
    # A step's time grows with a program's sequences, and most SMs would idle, so programs take few of them.
    # On AMD, a matmul of fewer than 16 rows replicates the weights in registers, and spills.
    block_batch = 16 if is_amd else 8 if uses_tensor_cores else 4
    block_n = min(padded_size, 64 if item_size == 8 else 128)
    return make_variant(
        STREAMED,
        block_batch=block_batch,
        units_per_program=triton.cdiv(hidden_size, block_n) * block_n,
        num_warps=8 if block_n == 128 else 4,
        block_n=block_n,
        block_k=max(64 // item_size, 16),
    )
