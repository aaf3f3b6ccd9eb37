"""Sequences of different lengths: the cache of their index tables, and their capture in a CUDA graph."""

import gc
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fused_ntm
from fused_ntm.ops import index_tables
from tests.support.comparison import assert_close
from tests.support.cuda import detach_all, forbid_synchronization
from tests.support.module_cases import (
    HIDDEN_SIZE,
    INPUT_SIZE,
    NTM_OPTIONS,
    TOLERANCE,
    run_module,
    run_reference,
)

LENGTHS = [3, 11, 1, 11, 9]
MODULES = {
    "NTM": lambda: fused_ntm.NTM(INPUT_SIZE, 5, **NTM_OPTIONS),
    "LSTM": lambda: fused_ntm.LSTM(INPUT_SIZE, HIDDEN_SIZE, num_layers=2, bidirectional=True),
    "GRU": lambda: fused_ntm.GRU(INPUT_SIZE, HIDDEN_SIZE),
}


def make_call(module, form, lengths, device):
    """The inputs, and a function of them."""
    padded = torch.randn(max(lengths), len(lengths), INPUT_SIZE, device=device)
    if form == "lengths":
        return (padded.requires_grad_(),), lambda input: module(input, lengths=lengths)
    packed = pack_padded_sequence(padded, lengths, enforce_sorted=False)
    inputs = (packed.data.requires_grad_(),)
    if form == "packed":
        return inputs, lambda data: module(packed._replace(data=data))
    reset = torch.rand(padded.shape[:2], device=device) < 0.3
    return inputs, lambda data: module.trace(packed._replace(data=data), reset=reset)


parametrize_calls = pytest.mark.parametrize(
    ("name", "form"), [("NTM", "lengths"), ("NTM", "packed_trace"), *[(name, "packed") for name in MODULES]]
)


@parametrize_calls
def test_repeated_call_reuses_index_tables(name, form):
    module = MODULES[name]()
    inputs, call = make_call(module, form, LENGTHS, "cpu")
    index_tables._get_cached_tables.cache_clear()
    with fused_ntm.use_backend("cpu"):
        with torch.inference_mode():  # its tensors could not be saved for backward
            call(*inputs)
        with mock.patch.object(index_tables, "_copy_tables") as copy_tables:
            actual = run_module(module, inputs, call)
    assert not copy_tables.called
    assert_close(actual, run_reference(module, inputs, call=call), **TOLERANCE)


def test_lengths_that_changed_in_place_are_read_again():
    module, input, lengths = MODULES["NTM"](), torch.randn(4, 2, INPUT_SIZE), torch.tensor([4, 2])
    module(input, lengths=lengths)
    lengths.numpy()[:] = 1, 3
    has_output = module(input, lengths=lengths)[0].ne(0).any(2)
    assert has_output.sum(0).tolist() == [1, 3]


@pytest.mark.gpu
@parametrize_calls
def test_cuda_graph_replays_after_calls_with_other_lengths(name, form):
    module = MODULES[name]().cuda()
    inputs, call = make_call(module, form, LENGTHS, "cuda")
    graph = torch.cuda.CUDAGraph()
    with fused_ntm.use_backend("triton"):
        run_module(module, inputs, call)  # compiles
        with torch.cuda.graph(graph), forbid_synchronization():
            actual = detach_all(run_module(module, inputs, call))
        with torch.no_grad():
            for length in range(1, index_tables.CACHE_SIZE + 2):
                other_inputs, other_call = make_call(module, form, [length, 2, 5, 7, 4], "cuda")
                other_call(*other_inputs)
    gc.collect()
    torch.cuda.empty_cache()
    # These take over any block of pinned or device memory that has been freed.
    sizes = [2**power for power in range(12)] * 8
    pinned = [torch.zeros(size, dtype=torch.int64, pin_memory=True) for size in sizes]
    pinned += [tensor.cuda() for tensor in pinned]
    inputs[0].detach().normal_()
    graph.replay()
    assert_close(actual, run_reference(module, inputs, call=call), **TOLERANCE)
