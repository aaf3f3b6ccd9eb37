"""Helpers for tests of host synchronization and CUDA graphs."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_map


@contextmanager
def forbid_synchronization():
    """A context in which torch raises on any synchronization of the host with the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def detach_all(tensors):
    """Frees the autograd graph, which would tie the leaves' AccumulateGrad nodes to the stream it ran on."""
    return tree_map(torch.detach, tensors)


@contextmanager
def count_graph_replays():
    """Yields a mock whose ``call_count`` is the number of replays. It keeps no graph alive."""
    counter, replay = mock.Mock(), torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: (counter(), replay(graph))[1]):
        yield counter
