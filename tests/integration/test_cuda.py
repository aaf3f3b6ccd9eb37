"""CUDA graphs, streams, host synchronization and multiple GPUs."""

import pytest
import torch

import fused_ntm
from tests.support.comparison import assert_close
from tests.support.cuda import detach_all, forbid_synchronization
from tests.support.module_cases import (
    INPUT_SIZE,
    LAYERS,
    NTM_OPTIONS,
    TOLERANCE,
    list_float_tensors,
    parametrize_modules,
    run_module,
    run_reference,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _force_triton_backend():
    with fused_ntm.use_backend("triton"):
        yield


@torch.no_grad()
def overwrite_tensors(inputs, values):
    for tensor, value in zip(list_float_tensors(inputs), list_float_tensors(values)):
        tensor.copy_(value)


@parametrize_modules()
def test_cuda_graph_replays_with_new_values(case):
    module, inputs, new_inputs = case.make_module("cuda"), case.make_inputs("cuda"), case.make_inputs("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_module(module, inputs)  # compiles
    with torch.cuda.graph(graph, stream=stream):
        actual = detach_all(run_module(module, inputs))
    overwrite_tensors(inputs, new_inputs)
    graph.replay()
    assert_close(actual, run_reference(module, new_inputs), **TOLERANCE)


@parametrize_modules()
def test_kernels_run_on_the_current_stream(case):
    module, inputs, new_inputs = case.make_module("cuda"), case.make_inputs("cuda"), case.make_inputs("cuda")
    run_module(module, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would see the old values
        overwrite_tensors(inputs, new_inputs)
        actual = detach_all(run_module(module, inputs))
    torch.cuda.synchronize()
    assert_close(actual, run_reference(module, new_inputs), **TOLERANCE)


@parametrize_modules()
def test_no_host_synchronization(case):
    module, inputs = case.make_module("cuda"), case.make_inputs("cuda")
    run_module(module, inputs)
    with forbid_synchronization():
        actual = run_module(module, inputs)
    assert_close(actual, run_reference(module, inputs), **TOLERANCE)


def test_no_host_synchronization_with_lengths():
    module = fused_ntm.NTM(INPUT_SIZE, 5, device="cuda", **NTM_OPTIONS)
    inputs = (torch.randn(3, 2, INPUT_SIZE, device="cuda", requires_grad=True),)

    def call(input):
        return module(input, lengths=[1, 3])

    run_module(module, inputs, call)
    with forbid_synchronization():
        actual = run_module(module, inputs, call)
    assert_close(actual, run_reference(module, inputs, call=call), **TOLERANCE)


@parametrize_modules()
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_non_current_device(case):
    module, inputs = case.make_module("cuda:1"), case.make_inputs("cuda:1")
    with torch.cuda.device(0):
        assert_close(run_module(module, inputs), run_reference(module, inputs), **TOLERANCE)


@parametrize_modules(LAYERS[:1])
@pytest.mark.usefixtures("dynamo_with_rnn")
def test_reduce_overhead(case):
    module = case.make_module("cuda")
    call = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # it warms up, records, and then replays
        inputs = case.make_inputs("cuda")
        expected = run_reference(module, inputs)
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(run_module(module, inputs, call), expected, **TOLERANCE)
