"""Replays a training step as a CUDA graph, with one graph for each batch shape."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_GRAPHS = 256  # further shapes run eagerly


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Collecting another graph destroys it, which invalidates a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass
class _StepGraph:
    inputs: tuple[Tensor, ...]  # on the device; every replay reads these
    graph: torch.cuda.CUDAGraph
    output: Tensor


class StepGraphs:
    """Runs ``step(inputs)`` eagerly the first time that their shapes occur, and as a graph afterwards.

    The eager run compiles the kernels and sets up cuBLAS, neither of which can be captured. It launches
    the same kernels as a replay, so the results do not depend on where a run was resumed.
    """

    def __init__(self, step: Callable[[tuple[Tensor, ...]], Tensor], device: torch.device) -> None:
        self._step, self._device = step, device
        self._graphs: dict[Hashable, _StepGraph | None] = {}  # None after the eager run
        self._stream = torch.cuda.Stream(device)  # the default stream cannot capture
        # One pool serves all graphs, since a step leaves nothing in it but the output, which is cloned.
        self._pool = torch.cuda.graph_pool_handle()

    def run_step(self, inputs: Sequence[Tensor]) -> Tensor:
        """``inputs`` may be on any device. All work is ordered on the caller's stream."""
        key = tuple([(tensor.shape, tensor.dtype) for tensor in inputs])
        captured = self._graphs.get(key)
        if captured is None:
            if key not in self._graphs:
                if len(self._graphs) < MAX_GRAPHS:
                    self._graphs[key] = None
                return self._step(self._copy_to_device(inputs))
            captured = self._graphs[key] = self._capture_graph(self._copy_to_device(inputs))
        else:
            for target, source in zip(captured.inputs, inputs):
                target.copy_(source, non_blocking=True)
        captured.graph.replay()
        return captured.output.clone()

    def _copy_to_device(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        options = {"non_blocking": True, "copy": True, "memory_format": torch.contiguous_format}
        return tuple([tensor.to(self._device, **options) for tensor in inputs])  # type: ignore[call-overload]

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> _StepGraph:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # Not `torch.cuda.graph`, which synchronizes and empties the allocator's cache.
        with torch.cuda.stream(self._stream), _pause_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = self._step(inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return _StepGraph(inputs, graph, output)
