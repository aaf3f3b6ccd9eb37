"""All gradients that an NTM's backward pass sums over its rows or its batch, in one launch.

A small NTM would otherwise need a dozen GEMMs, sums and copies, each of which takes less time to run
than to launch. A program computes one tile of one `Reduction`, in a fixed order and without atomics.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fused_ntm_kernels.gpu.ntm.config import get_state_sizes
from fused_ntm_kernels.gpu.primitives.numerics import INTERPRETED
from fused_ntm_kernels.gpu.runtime.launch import launch_kernel
from fused_ntm_kernels.interface import NTMGradients, NTMKernelState, NTMSavedTensors, NTMShape

# A GPU needs many small tiles to fill its SMs, while the interpreter's time grows with their number.
BLOCK_OUTPUTS, BLOCK_INPUTS = (512, 128) if INTERPRETED else (32, 32)
BLOCK_ROWS, NUM_WARPS = 64, 8

# Indices into the kernel's `sources`. The tensors of the state's gradient start at STATE.
INPUT_GATES, HIDDEN_GATES, HEADS, PREVIOUS_READS, PREVIOUS_HIDDEN, LOWER_HIDDEN, FEATURES, INPUT = range(8)
STATE = INPUT + 1


class Reduction(NamedTuple):
    """``weight = grad.T @ input`` and ``bias = grad.sum(0)``, on tensors that it refers to by index."""

    grad: int  # in `sources`: [layers, rows, output_size]
    grad_layer: int
    output_size: int
    bias: int  # in `outputs`
    has_bias: int = 1
    state_bit: int = 0  # not 0 for a tensor of the state, whose rows are the batch and which has no weight
    input: int = INPUT  # in `sources`: [layers, rows, input_stride]
    input_layer: int = 0
    input_size: int = 0
    input_stride: int = 0
    weight: int = 0  # in `outputs`: [output_size, weight_stride], from the column `weight_column` on
    weight_column: int = 0
    weight_stride: int = 0
    first_program: int = 0
    end_program: int = 0


class _LinearInput(NamedTuple):
    """One of the inputs whose concatenation a linear layer takes."""

    source: int
    layer: int
    size: int
    stride: int


class ReductionConfig(NamedTuple):
    reductions: tuple[Reduction, ...]
    reduction_count: int
    block_outputs: int
    block_inputs: int
    block_rows: int


@triton.jit
def _resolve_reduction(
    sources: tl.tuple, outputs: tl.tuple, sizes: tl.tuple, CONFIG: tl.constexpr, INDEX: tl.constexpr
) -> tl.tuple:
    """One reduction as run-time values, so that all reductions share one compiled loop.

    Pointers become integers, because AMD's backend cannot compile a branch that selects among them.
    """
    ENTRY: tl.constexpr = CONFIG.reductions[INDEX]
    row_count, batch_size, state_bits = sizes
    output_size = tl.full((), ENTRY.output_size, tl.int32)
    if ENTRY.state_bit != 0:
        row_count = tl.where(state_bits & ENTRY.state_bit != 0, batch_size, 0)
    return (
        tl.program_id(0) - ENTRY.first_program,
        row_count,
        (sources[ENTRY.grad] + row_count * (ENTRY.grad_layer * ENTRY.output_size)).to(tl.int64),
        output_size,
        outputs[ENTRY.bias].to(tl.int64),
        tl.full((), ENTRY.has_bias, tl.int32),
        (sources[ENTRY.input] + row_count * (ENTRY.input_layer * ENTRY.input_stride)).to(tl.int64),
        tl.full((), ENTRY.input_size, tl.int32),
        tl.full((), ENTRY.input_stride, tl.int32),
        (outputs[ENTRY.weight] + ENTRY.weight_column).to(tl.int64),
        tl.full((), ENTRY.weight_stride, tl.int32),
    )


@triton.jit
def _reduce_tile(reduction: tl.tuple, CONFIG: tl.constexpr) -> None:
    BLOCK_O: tl.constexpr = CONFIG.block_outputs
    BLOCK_I: tl.constexpr = CONFIG.block_inputs
    BLOCK_R: tl.constexpr = CONFIG.block_rows
    tile, row_count, grad, output_size, bias, has_bias = reduction[:6]
    input, input_size, input_stride, weight, weight_stride = reduction[6:]
    POINTER: tl.constexpr = tl.pointer_type(tl.float32)
    grad, bias, input, weight = grad.to(POINTER), bias.to(POINTER), input.to(POINTER), weight.to(POINTER)
    output_tile_count = (output_size + (BLOCK_O - 1)) // BLOCK_O
    input_tile = tile // output_tile_count
    outputs = tile % output_tile_count * BLOCK_O + tl.arange(0, BLOCK_O)
    inputs = input_tile * BLOCK_I + tl.arange(0, BLOCK_I)
    output_mask, input_mask = (outputs < output_size)[None, :], (inputs < input_size)[None, :]

    weight_sum = tl.full((BLOCK_O, BLOCK_I), 0, tl.float32)
    bias_sums = tl.full((BLOCK_R, BLOCK_O), 0, tl.float32)
    rows = tl.arange(0, BLOCK_R)[:, None]
    grad_stride = output_size.to(tl.int64)  # a batch of memories may have more than 2**31 elements
    grad += rows * grad_stride + outputs[None, :]
    input += rows * input_stride + inputs[None, :]
    for first_row in range(0, row_count, BLOCK_R):
        row_mask = rows < row_count - first_row
        grad_tile = tl.load(grad + first_row * grad_stride, row_mask & output_mask, 0)
        input_values = tl.load(input + first_row * input_stride, row_mask & input_mask, 0)
        weight_sum = tl.dot(tl.trans(grad_tile), input_values, weight_sum, input_precision="ieee")
        bias_sums += grad_tile

    weight_offsets = outputs[:, None] * weight_stride + inputs[None, :]
    tl.store(weight + weight_offsets, weight_sum, (outputs < output_size)[:, None] & input_mask)
    if (input_tile == 0) & (has_bias != 0) & (row_count > 0):
        tl.store(bias + outputs, tl.sum(bias_sums, 0), outputs < output_size)


@triton.jit(do_not_specialize=["input", "num_tokens", "batch_size", "state_bits"])
def ntm_weights_backward_kernel(
    input: tl.tensor,
    buffers: tl.tuple,
    grad_state: tl.tuple,
    outputs: tl.tuple,
    num_tokens: tl.tensor,
    batch_size: tl.tensor,
    state_bits: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    sources, sizes = buffers + (input,) + grad_state, (num_tokens, batch_size, state_bits)  # noqa: RUF005
    program = tl.program_id(0)
    reduction = _resolve_reduction(sources, outputs, sizes, CONFIG, 0)
    REDUCTION_COUNT: tl.constexpr = CONFIG.reduction_count
    for index in tl.static_range(1, REDUCTION_COUNT):
        if (
            program >= CONFIG.reductions[index].first_program
            and program < CONFIG.reductions[index].end_program
        ):
            reduction = _resolve_reduction(sources, outputs, sizes, CONFIG, index)
    _reduce_tile(reduction, CONFIG)


def _list_weight_reductions(shape: NTMShape, input_size: int) -> list[Reduction]:
    """``outputs`` holds a weight and then its bias for each linear layer, in the op's order."""
    hidden_size, read_size = shape.hidden_size, shape.num_read_heads * shape.memory_width
    gate_size = shape.cell.gate_count * hidden_size
    reductions: list[Reduction] = []

    def add_linear_layer(grad: int, layer: int, output_size: int, *inputs: _LinearInput) -> None:
        weight, column = reductions[-1].weight + 2 if reductions else 0, 0
        weight_stride = sum(input.size for input in inputs)
        for input in inputs:
            reduction = Reduction(
                grad=grad,
                grad_layer=layer,
                output_size=output_size,
                bias=weight + 1,
                has_bias=int(column == 0),
                input=input.source,
                input_layer=input.layer,
                input_size=input.size,
                input_stride=input.stride,
                weight=weight,
                weight_column=column,
                weight_stride=weight_stride,
            )
            reductions.append(reduction)
            column += input.size

    for layer in range(shape.num_layers):
        if layer == 0:
            inputs = [
                _LinearInput(INPUT, layer=0, size=input_size, stride=input_size),
                _LinearInput(PREVIOUS_READS, layer=0, size=read_size, stride=read_size),
            ]
        else:
            inputs = [_LinearInput(LOWER_HIDDEN, layer=layer - 1, size=hidden_size, stride=hidden_size)]
        add_linear_layer(INPUT_GATES, layer, gate_size, *inputs)
        if shape.cell.is_recurrent:
            previous_hidden = _LinearInput(PREVIOUS_HIDDEN, layer=layer, size=hidden_size, stride=hidden_size)
            add_linear_layer(HIDDEN_GATES, layer, gate_size, previous_hidden)
    controller_output = _LinearInput(FEATURES, layer=0, size=hidden_size, stride=hidden_size + read_size)
    add_linear_layer(HEADS, 0, shape.head_parameter_count, controller_output)
    return reductions


@cache
def _make_config(shape: NTMShape, input_size: int) -> ReductionConfig:
    reductions = _list_weight_reductions(shape, input_size)
    first_output = reductions[-1].bias + 1
    # The memory comes last, so that the grid can omit its many tiles when it needs no sum.
    for state_index, size in reversed(list(enumerate(get_state_sizes(shape)))):
        reductions.append(
            Reduction(
                grad=STATE + state_index,
                grad_layer=0,
                output_size=size,
                bias=first_output + state_index,
                state_bit=1 << state_index,
            )
        )
    end_program = 0
    for index, reduction in enumerate(reductions):
        input_tile_count = max(1, triton.cdiv(reduction.input_size, BLOCK_INPUTS))
        first_program = end_program
        end_program += triton.cdiv(reduction.output_size, BLOCK_OUTPUTS) * input_tile_count
        reductions[index] = reduction._replace(first_program=first_program, end_program=end_program)
    return ReductionConfig(
        reductions=tuple(reductions),
        reduction_count=len(reductions),
        block_outputs=BLOCK_OUTPUTS,
        block_inputs=BLOCK_INPUTS,
        block_rows=BLOCK_ROWS,
    )


def launch_ntm_weights_backward(
    shape: NTMShape,
    input: Tensor,
    features: Tensor,
    saved: NTMSavedTensors,
    grads: NTMGradients,
    grad_parameters: Sequence[Tensor],
    grad_initial_state: NTMKernelState,
) -> None:
    """The float32 gradients of the parameters. See `Kernels.launch_ntm_weights_backward`.

    Args:
        shape: The NTM's sizes.
        input: The NTM's input [R, I], contiguous.
        features: The controller's output and the reads, [R, U + Hr·M].
        saved: What `launch_ntm_forward` saved.
        grads: What `launch_ntm_backward` stored.
        grad_parameters: Gets the gradient of each weight and bias, in the op's order.
        grad_initial_state: Each tensor that is not None gets that of ``grads.initial_state``, summed over B.
    """
    num_tokens, input_size = input.shape
    config = _make_config(shape, input_size)
    grad_state = tuple([grad for grad in grads.initial_state if grad is not None])
    state_bits, batch_size, state_sums = 0, 0, []
    for state_index, (grad, total) in enumerate(zip(grad_state, grad_initial_state)):
        if total is not None:
            state_bits, batch_size = state_bits | 1 << state_index, grad.shape[0]
        # An omitted sum still gets a pointer, so that a new batch size compiles nothing.
        state_sums.append(grad if total is None else total)
    program_count = next(
        reduction.end_program
        for reduction in reversed(config.reductions)
        if reduction.state_bit & state_bits == reduction.state_bit
    )
    launch_kernel(
        ntm_weights_backward_kernel,
        (program_count,),
        input,
        (*grads[:3], saved.previous_reads, saved.previous_hidden, saved.lower_hidden, features),
        grad_state,
        (*grad_parameters, *state_sums),
        num_tokens,
        batch_size,
        state_bits,
        config,
        num_warps=NUM_WARPS,
    )
