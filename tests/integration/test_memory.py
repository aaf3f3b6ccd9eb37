"""Reference cycles and memory leaks."""

import gc
import sys
from pathlib import Path

import pytest
import torch

import fused_ntm
from fused_ntm.training import ClippedOptimizer, OptimizerSettings
from tests.support.module_cases import (
    LAYERS,
    MODULE_CASES,
    compute_sine_loss,
    list_float_tensors,
    parametrize_modules,
)


@parametrize_modules()
def test_call_creates_no_reference_cycle(case):
    """A cycle through the graph would hold every step's buffers until a collection happened to run."""
    module, inputs = case.make_module("cpu"), case.make_inputs("cpu")

    def run_twice():
        with fused_ntm.use_backend("cpu"):
            module(*inputs)  # a graph that is dropped without backward
            compute_sine_loss(module(*inputs)).backward()

    run_twice()
    gc.freeze()  # so that only what follows is searched
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        run_twice()
        gc.collect()
        assert list_float_tensors(gc.garbage) == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()


def get_resident_bytes():
    import resource

    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("cases", "step_count"), [(LAYERS[:1], 100_000), (MODULE_CASES, 30_000)], ids=["NTM", "round-robin"]
)
def test_training_leaks_no_memory(cases, step_count):
    modules = [case.make_module("cpu") for case in cases]
    optimizers = [ClippedOptimizer(module, OptimizerSettings("adam", 1e-5)) for module in modules]

    def train_modules(step_count):
        for step in range(step_count):
            index = step % len(cases)
            inputs = cases[index].input_factory(1 + step % 3, 1 + step % 11)
            compute_sine_loss(list_float_tensors(modules[index](*inputs))[0]).backward()
            optimizers[index].step()

    with fused_ntm.use_backend("cpu"):
        train_modules(3000)
        before = get_resident_bytes(), sys.getallocatedblocks()
        train_modules(step_count)
    # Less than the smallest allocation per step, and than one Python object in 20 steps.
    assert get_resident_bytes() - before[0] < 16 * step_count
    assert sys.getallocatedblocks() - before[1] < step_count / 20
    states = [next(iter(optimizer.state_dict().values())) for optimizer in optimizers]
    assert sum(state["step"] for state in states) == 3000 + step_count


def test_saved_tensor_hooks_receive_no_views_of_a_larger_block():
    def pack(tensor):
        sizes.append((tensor.untyped_storage().nbytes(), tensor.nbytes))
        return tensor

    layer, input, sizes = fused_ntm.GRU(8, 32), torch.randn(100, 16, 8), []
    layer(input)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        layer(input)
    assert sizes
    assert [(storage_size, size) for storage_size, size in sizes if storage_size != size] == []
