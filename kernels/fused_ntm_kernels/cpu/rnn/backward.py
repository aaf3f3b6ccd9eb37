"""The backward kernel of a recurrent layer: all time steps and both directions in one launch."""

from torch import Tensor

from fused_ntm_kernels.cpu.primitives.matrices import accumulate_matrix, allocate_zeros, copy_matrix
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
    GradientsArgument,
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
from fused_ntm_kernels.cpu.rnn.step import run_recurrent_step_backward
from fused_ntm_kernels.cpu.runtime.launch import Kernel
from fused_ntm_kernels.cpu.runtime.marshalling import MatrixList
from fused_ntm_kernels.cpu.runtime.worker import Worker, allocate_2d, get_work_range
from fused_ntm_kernels.interface import RNNGradients, RNNSavedTensors, RNNState, RNNWeights, SequenceMetadata


@Kernel
def _rnn_backward(
    worker: Worker,
    config: RNNConfig,
    metadata: MetadataArgument,
    saved: SavedArgument,
    grad_output: View3D,
    grad_final_state: StateArgument,
    grads: GradientsArgument,
    weights: MatrixList,
) -> None:
    _, num_directions, hidden_size, gate_size, output_size, num_partitions = config
    zeros, should_pack = allocate_zeros(worker, max(hidden_size, output_size)), should_pack_weights(metadata)
    begin, end = get_work_range(worker, num_directions * num_partitions)
    for item in range(begin, end):
        direction, index = item // num_partitions, item % num_partitions
        partition, num_slots = partition_batch(metadata, index, num_partitions, MAX_GROUP_SIZE)
        weight_hh, _, weight_hr = get_direction_weights(weights, direction)
        packed_hh = prepare_step_weights(worker, weight_hh, (gate_size, output_size), False, should_pack)
        layer = allocate_layer(worker, config, packed_hh, zeros, num_slots)
        packed_hr = prepare_step_weights(worker, weight_hr, (output_size, hidden_size), False, should_pack)
        grad_hidden = grad_unprojected = layer.hidden
        if is_present(weight_hr):
            grad_unprojected = allocate_2d(worker, num_slots, hidden_size)

        for offset in range(0, partition.size, num_slots):
            group = slice_range(partition, offset, num_slots)
            load_state(layer, grad_final_state, direction, group)
            length = get_length(metadata, group.begin)
            for step in range(length):
                rows = get_active_rows(metadata, group, step if direction else length - 1 - step)
                grad_step_output = select_step(grad_output, direction, rows)
                accumulate_matrix(grad_hidden, grad_step_output, rows.size, output_size)
                if is_present(weight_hr):
                    grad_projected = select_step(grads.projected_hidden, direction, rows)
                    copy_matrix(grad_projected, grad_hidden, rows.size, output_size)
                    shape = rows.size, output_size, hidden_size
                    multiply_step_weights(step, grad_unprojected, zeros, grad_hidden, packed_hr, shape)
                saved_step = select_saved_step(saved.gates, saved, direction, rows)
                grad_input_gates = select_step(grads.input_gates, direction, rows)
                grad_hidden_gates = select_step(grads.hidden_gates, direction, rows)
                run_recurrent_step_backward(
                    layer, step, rows.size, saved_step, grad_unprojected, grad_input_gates, grad_hidden_gates
                )
                apply_resets(layer, metadata, rows)
            store_state(layer, grads.initial_state, direction, group)


def launch_rnn_backward(
    cell_type: int,
    metadata: SequenceMetadata,
    weights: RNNWeights,
    saved: RNNSavedTensors,
    grad_output: Tensor,
    grad_final_state: RNNState,
    grads: RNNGradients,
) -> None:
    """See `Kernels.launch_rnn_backward`. ``grad_output`` is [R, D, P], and ``grads`` gets the results."""
    num_workers, config = plan_launch(cell_type, weights, metadata.batch_size, grad_output.shape[0])
    inputs = *config, *metadata, *saved, grad_output, *grad_final_state
    outputs = grads.input_gates, grads.hidden_gates, grads.projected_hidden, *grads.initial_state
    _rnn_backward(saved.gates.dtype, num_workers, (*inputs, *outputs, *list_weights(weights)))
