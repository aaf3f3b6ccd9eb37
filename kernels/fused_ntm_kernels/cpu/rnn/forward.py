"""The forward kernel of a recurrent layer: all time steps and both directions in one launch."""

from torch import Tensor

from fused_ntm_kernels.cpu.primitives.matrices import allocate_zeros, copy_matrix
from fused_ntm_kernels.cpu.primitives.packed_matmul import multiply_step_weights, prepare_step_weights
from fused_ntm_kernels.cpu.primitives.sequence_groups import (
    MetadataArgument,
    get_active_rows,
    get_length,
    partition_batch,
    should_pack_weights,
    slice_range,
)
from fused_ntm_kernels.cpu.primitives.views import View3D, is_present
from fused_ntm_kernels.cpu.rnn.config import (
    MAX_GROUP_SIZE,
    NO_SAVED_TENSORS,
    RNNConfig,
    SavedArgument,
    StateArgument,
    get_direction_weights,
    list_weights,
    plan_launch,
)
from fused_ntm_kernels.cpu.rnn.state import (
    allocate_layer,
    apply_resets,
    load_state,
    select_saved_step,
    select_step,
    store_state,
)
from fused_ntm_kernels.cpu.rnn.step import run_recurrent_step
from fused_ntm_kernels.cpu.runtime.launch import Kernel
from fused_ntm_kernels.cpu.runtime.marshalling import MatrixList
from fused_ntm_kernels.cpu.runtime.worker import Worker, allocate_2d, get_work_range
from fused_ntm_kernels.interface import RNNSavedTensors, RNNState, RNNWeights, SequenceMetadata


@Kernel
def _rnn_forward(
    worker: Worker,
    config: RNNConfig,
    metadata: MetadataArgument,
    input_projection: View3D,
    initial_state: StateArgument,
    output: View3D,
    final_state: StateArgument,
    saved: SavedArgument,
    weights: MatrixList,
) -> None:
    _, num_directions, hidden_size, gate_size, output_size, num_partitions = config
    zeros, should_pack = allocate_zeros(worker, max(gate_size, output_size)), should_pack_weights(metadata)
    begin, end = get_work_range(worker, num_directions * num_partitions)
    for item in range(begin, end):
        direction, index = item // num_partitions, item % num_partitions
        partition, num_slots = partition_batch(metadata, index, num_partitions, MAX_GROUP_SIZE)
        weight_hh, bias_hh, weight_hr = get_direction_weights(weights, direction)
        packed_hh = prepare_step_weights(worker, weight_hh, (gate_size, output_size), True, should_pack)
        addend = bias_hh if is_present(bias_hh) else zeros
        layer = allocate_layer(worker, config, packed_hh, addend, num_slots)
        packed_hr = prepare_step_weights(worker, weight_hr, (output_size, hidden_size), True, should_pack)
        hidden_gates = allocate_2d(worker, num_slots, gate_size)
        unprojected = allocate_2d(worker, num_slots, hidden_size) if is_present(weight_hr) else layer.hidden

        for offset in range(0, partition.size, num_slots):
            group = slice_range(partition, offset, num_slots)
            load_state(layer, initial_state, direction, group)
            length = get_length(metadata, group.begin)
            for step in range(length):
                rows = get_active_rows(metadata, group, length - 1 - step if direction else step)
                apply_resets(layer, metadata, rows)
                saved_step = select_saved_step(input_projection, saved, direction, rows)
                run_recurrent_step(layer, step, rows.size, saved_step, hidden_gates, unprojected)
                if is_present(weight_hr):
                    shape = rows.size, hidden_size, output_size
                    multiply_step_weights(step, layer.hidden, zeros, unprojected, packed_hr, shape)
                    if is_present(saved.gates):
                        saved_unprojected = select_step(saved.unprojected_hidden, direction, rows)
                        copy_matrix(saved_unprojected, unprojected, rows.size, hidden_size)
                copy_matrix(select_step(output, direction, rows), layer.hidden, rows.size, output_size)
            store_state(layer, final_state, direction, group)


def launch_rnn_forward(
    cell_type: int,
    metadata: SequenceMetadata,
    weights: RNNWeights,
    input_projection: Tensor,
    initial_state: RNNState,
    output: Tensor,
    final_state: RNNState,
    saved: RNNSavedTensors | None,
) -> None:
    """See `Kernels.launch_rnn_forward`. ``input_projection`` is [R, D, G·U], and ``output`` [R, D, P]."""
    num_workers, config = plan_launch(cell_type, weights, metadata.batch_size, output.shape[0])
    inputs = *config, *metadata, input_projection, *initial_state
    outputs = output, *final_state, *(saved or NO_SAVED_TENSORS)
    _rnn_forward(output.dtype, num_workers, (*inputs, *outputs, *list_weights(weights)))
