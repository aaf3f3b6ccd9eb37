"""The controller's weights: their order among a kernel's arguments, and their packing into panels."""

from typing import NamedTuple

from torch import Tensor

from fused_ntm_kernels.cpu.ntm.config import NTMConfig
from fused_ntm_kernels.cpu.primitives.packed_matmul import (
    allocate_panels,
    pack_panels,
    prepare_step_weights,
    view_step_weights,
)
from fused_ntm_kernels.cpu.primitives.simd import count_panel_lanes
from fused_ntm_kernels.cpu.primitives.views import View2D, View3D, slice_rows
from fused_ntm_kernels.cpu.runtime.jit import device_function, inline_function
from fused_ntm_kernels.cpu.runtime.marshalling import MatrixList
from fused_ntm_kernels.cpu.runtime.worker import Worker
from fused_ntm_kernels.interface import CELL_SPECS, NTMWeights

INPUT, HIDDEN = range(2)  # a layer's two linear maps: W_ih with b_ih, and W_hh with b_hh


def list_controller_weights(weights: NTMWeights) -> list[Tensor | None]:
    """The `MatrixList` of weight_ih, bias_ih, weight_hh and bias_hh for each layer."""
    missing = [None] * len(weights.input)
    layers = zip(weights.input, weights.input_bias, weights.hidden or missing, weights.hidden_bias or missing)
    return [tensor for layer in layers for tensor in layer]


class ControllerWeights(NamedTuple):
    """The weights for `multiply_step_weights`: transposed in forward, and as stored in backward."""

    unpacked: MatrixList
    transposed: bool
    reads: View3D  # the first layer's W_ih, restricted to the columns of the reads
    panels: View3D  # the [G·U, U] matrices: W_ih of all later layers, then W_hh of all layers
    panels_per_matrix: int  # 0 if the weights are not packed


@inline_function
def get_layer_bias(weights: ControllerWeights, layer: int, linear: int) -> View2D:
    """``linear`` is `INPUT` or `HIDDEN`."""
    return weights.unpacked[4 * layer + 2 * linear + 1]


@inline_function
def get_layer_weight(config: NTMConfig, weights: ControllerWeights, layer: int, linear: int) -> View3D:
    """``linear`` is `HIDDEN`, or `INPUT` for any ``layer`` but the first."""
    if not weights.panels_per_matrix:
        return view_step_weights(weights.unpacked[4 * layer + 2 * linear], weights.transposed)
    return slice_rows(weights.panels, (linear * config.num_layers + layer - 1) * weights.panels_per_matrix)


@device_function
def prepare_controller_weights(
    worker: Worker, config: NTMConfig, unpacked: MatrixList, transposed: bool, should_pack: bool
) -> ControllerWeights:
    gate_size, hidden_size, panel_width = config.gate_size, config.hidden_size, count_panel_lanes(worker.zero)
    depth, num_columns = (hidden_size, gate_size) if transposed else (gate_size, hidden_size)
    panels_per_matrix = (num_columns + panel_width - 1) // panel_width if should_pack else 0
    num_linears = 2 if CELL_SPECS[config.cell_type].is_recurrent else 1
    num_panels = panels_per_matrix * (num_linears * config.num_layers - 1)
    reads_shape = gate_size, config.read_size
    weights = ControllerWeights(
        unpacked=unpacked,
        transposed=transposed,
        reads=prepare_step_weights(worker, unpacked[0], reads_shape, transposed, should_pack),
        panels=allocate_panels(worker, depth, num_panels * panel_width),
        panels_per_matrix=panels_per_matrix,
    )
    for layer in range(config.num_layers if should_pack else 0):
        for linear in range(INPUT if layer else HIDDEN, num_linears):
            panels = get_layer_weight(config, weights, layer, linear)
            pack_panels(panels, unpacked[4 * layer + 2 * linear], transposed, depth, num_columns)
    return weights
