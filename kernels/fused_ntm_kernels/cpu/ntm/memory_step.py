"""One time step of one sequence's memory: all heads address, then read, then write."""

from typing import NamedTuple

from fused_ntm_kernels.cpu.memory import content, location, read_write
from fused_ntm_kernels.cpu.memory.read_write import MemoryLayout, ReadShape
from fused_ntm_kernels.cpu.memory.workspace import AddressWorkspace, allocate_address_workspace
from fused_ntm_kernels.cpu.ntm.config import NTMConfig
from fused_ntm_kernels.cpu.ntm.heads import get_address_arguments, get_write_arguments
from fused_ntm_kernels.cpu.primitives.views import View1D, View2D, add_leading_axis
from fused_ntm_kernels.cpu.runtime.jit import device_function, inline_function
from fused_ntm_kernels.cpu.runtime.worker import Worker

_COSINE_EPS = 1e-8


class MemoryStep(NamedTuple):
    """The values of one step, or their gradients."""

    parameters: View1D  # [C] the activated head parameters
    memory: View2D  # [M, N] before the write
    weights: View2D  # [H, N]


@inline_function
def allocate_workspace(worker: Worker, config: NTMConfig) -> AddressWorkspace:
    return allocate_address_workspace(
        worker, config.num_heads, config.num_memory_rows, config.memory_width, config.num_shifts, _COSINE_EPS
    )


@device_function
def run_write_step(config: NTMConfig, values: MemoryStep, out: View2D) -> None:
    """``out`` gets the memory after the write, and may alias ``values.memory``."""
    layout = MemoryLayout(transposed=True, major_size=config.memory_width, minor_size=config.num_memory_rows)
    arguments = get_write_arguments(config, values.parameters, values.weights)
    read_write.write_memory(layout, config.num_write_heads, out, values.memory, arguments)


@device_function
def run_memory_step(config: NTMConfig, workspace: AddressWorkspace, values: MemoryStep, out: View1D) -> None:
    """Updates ``values.memory`` and ``values.weights`` in place. ``out`` [Hr·M] gets the reads."""
    parameters, memory, weights = values
    arguments = get_address_arguments(config, parameters, weights)
    content.compute_key_dots_transposed(workspace, memory, arguments.key)
    content.compute_content_weights(workspace, arguments)
    location.address_by_location(workspace, arguments, weights)

    shape = ReadShape(config.num_read_heads, config.num_memory_rows, config.memory_width)
    reads = add_leading_axis(out, config.memory_width)
    read_write.read_memory_transposed(shape, reads, workspace.zeros, memory, weights)
    run_write_step(config, values, memory)


@device_function
def run_memory_step_backward(
    config: NTMConfig,
    workspace: AddressWorkspace,
    values: MemoryStep,
    previous_weights: View2D,
    grad_out: View1D,
    grads: MemoryStep,
) -> None:
    """Backpropagates ``grads.memory`` and ``grads.weights`` in place, and overwrites ``grads.parameters``."""
    parameters, memory, weights = values
    read_write.write_memory_backward(
        MemoryLayout(transposed=True, major_size=config.memory_width, minor_size=config.num_memory_rows),
        config.num_write_heads,
        grads.memory,
        memory,
        get_write_arguments(config, parameters, weights),
        grads.memory,
        get_write_arguments(config, grads.parameters, grads.weights),
        workspace.grad,
    )

    shape = ReadShape(config.num_read_heads, config.num_memory_rows, config.memory_width)
    grad_reads = add_leading_axis(grad_out, config.memory_width)
    read_write.read_memory_transposed_backward(
        shape, grad_reads, memory, weights, grads.memory, grads.weights
    )

    arguments = get_address_arguments(config, parameters, previous_weights)
    content.compute_key_dots_transposed(workspace, memory, arguments.key)
    content.compute_content_weights(workspace, arguments)
    location.compute_log_shifted_weights(workspace, arguments)

    grad_arguments = get_address_arguments(config, grads.parameters, grads.weights)
    location.address_by_location_backward(workspace, arguments, weights, grads.weights, grad_arguments)
    content.compute_content_weights_backward(workspace, arguments, workspace.grad, grad_arguments)
    content.compute_key_dots_transposed_backward(
        workspace, memory, arguments.key, grads.memory, grad_arguments.key
    )
