"""The launch configuration of the recurrent layer's kernels, and the marshalling of their arguments."""

from typing import Annotated, Any, NamedTuple

from torch import Tensor

from fused_ntm_kernels.cpu.primitives.views import View2D, View3D
from fused_ntm_kernels.cpu.runtime.jit import inline_function
from fused_ntm_kernels.cpu.runtime.launch import select_worker_count
from fused_ntm_kernels.cpu.runtime.marshalling import MatrixList, TupleFields
from fused_ntm_kernels.cpu.runtime.system import TILE_ROWS
from fused_ntm_kernels.interface import CELL_SPECS, RNNGradients, RNNSavedTensors, RNNState, RNNWeights

MAX_GROUP_SIZE = 8 * TILE_ROWS

StateArgument = Annotated[Any, TupleFields(RNNState, (View3D, View3D))]
SavedArgument = Annotated[Any, TupleFields(RNNSavedTensors, (View3D, View3D, View3D, View3D))]
GradientsArgument = Annotated[Any, TupleFields(RNNGradients, (View3D, View3D, View3D, StateArgument))]
NO_SAVED_TENSORS = (None,) * len(RNNSavedTensors._fields)


class RNNConfig(NamedTuple):
    cell_type: int
    num_directions: int
    hidden_size: int  # U
    gate_size: int  # G·U
    output_size: int  # P
    num_partitions: int  # of the batch; a work item is one partition in one direction


def plan_launch(
    cell_type: int, weights: RNNWeights, batch_size: int, num_tokens: int
) -> tuple[int, RNNConfig]:
    """The number of workers, and the configuration."""
    num_directions, (gate_size, output_size) = len(weights.hidden), weights.hidden[0].shape
    work = num_tokens * num_directions * gate_size * (output_size + 32)
    num_workers = select_worker_count(num_directions * batch_size, work)
    num_partitions = num_workers if num_workers % num_directions else num_workers // num_directions
    return num_workers, RNNConfig(
        cell_type=cell_type,
        num_directions=num_directions,
        hidden_size=gate_size // CELL_SPECS[cell_type].gate_count,
        gate_size=gate_size,
        output_size=output_size,
        num_partitions=min(batch_size, num_partitions),
    )


def list_weights(weights: RNNWeights) -> list[Tensor | None]:
    """The `MatrixList` that `get_direction_weights` reads."""
    missing = [None] * len(weights.hidden)
    directions = zip(weights.hidden, weights.hidden_bias or missing, weights.projection or missing)
    return [tensor for direction in directions for tensor in direction]


@inline_function
def get_direction_weights(weights: MatrixList, direction: int) -> tuple[View2D, View2D, View2D]:
    """weight_hh, bias_hh and weight_hr. The last two may be null."""
    return weights[3 * direction], weights[3 * direction + 1], weights[3 * direction + 2]
