"""The functional ops with CUDA devices, streams and graphs."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from fused_ntm import functional, reference
from tests.support.comparison import list_tensors, make_grad_outputs, run_forward_backward
from tests.support.op_cases import (
    OPS,
    assert_matches_reference,
    make_arguments,
    make_leaves,
)

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("op", OPS)
def test_op_non_current_device(op):
    with torch.cuda.device(0):
        assert_matches_reference(op, make_arguments(op, "cuda:1"))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("op", OPS)
def test_op_side_stream(op):
    values = make_arguments(op, "cuda")
    expected = assert_matches_reference(op, values)
    arguments = make_leaves(tree_map_only(torch.Tensor, torch.zeros_like, values), "cuda")
    grad_outputs = make_grad_outputs(expected[: -len(list_tensors(arguments))])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would run first, on the zeros
        for tensor, value in zip(list_tensors(arguments), list_tensors(values)):
            tensor.detach().copy_(value.detach())
        actual = run_forward_backward(getattr(functional, op), **arguments, grad_outputs=grad_outputs)
    torch.cuda.synchronize()
    assert_close(actual, expected)


@pytest.mark.parametrize("op", OPS)
def test_op_cuda_graph_capture(op):
    arguments, graph, stream = make_arguments(op, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        grad_outputs = [
            torch.randn_like(output) for output in list_tensors(getattr(reference, op)(**arguments))
        ]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run_forward_backward(getattr(functional, op), **arguments, grad_outputs=grad_outputs)  # compiles
    with torch.cuda.graph(graph, stream=stream):
        captured = run_forward_backward(getattr(functional, op), **arguments, grad_outputs=grad_outputs)
    values = make_arguments(op, "cuda")
    for tensor, value in zip(list_tensors(arguments), list_tensors(values)):
        tensor.detach().copy_(value.detach())
    graph.replay()
    assert_close(captured, run_forward_backward(getattr(reference, op), **values, grad_outputs=grad_outputs))
