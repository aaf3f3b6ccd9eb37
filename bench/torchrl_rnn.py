"""TorchRL's Triton LSTM and GRU with resets: the kernels under its ``recurrent_backend="triton"``."""

import torch
from torchrl.modules.tensordict_module._rnn_triton import gru_triton, lstm_triton

from fused_ntm.benchmark.cases.base import GraphedCall
from fused_ntm.testing.timer import make_output_gradient


def make_call(case, workload):
    """All tensors are converted to TorchRL's batch-first layout once, outside the timed call."""

    def to_batch_first(tensor):
        return tensor.detach().transpose(0, 1).contiguous()

    input, *weights = workload.inputs
    input, is_init = to_batch_first(input).requires_grad_(case.backward), to_batch_first(workload.reset)
    zeros = input.new_zeros(
        case.batch_size, case.length, case.hidden_size
    )  # the state after a reset, per step
    grad_output = to_batch_first(make_output_gradient(zeros.transpose(0, 1), 0))
    layer, states = (lstm_triton, (zeros, zeros)) if case.cell == "LSTM" else (gru_triton, (zeros,))
    precision = "tf32" if case.uses_tf32 else "ieee"

    def call():
        output = layer(input, *states, *weights, is_init, input_precision=precision)[0]
        if not case.backward:
            return output.transpose(0, 1)
        grad_input, *grad_weights = torch.autograd.grad(output, [input, *weights], grad_output)
        return output.transpose(0, 1), grad_input.transpose(0, 1), grad_weights

    return GraphedCall(call) if case.graphed else call
