"""Selecting a backend: overlapping blocks, checkpoints, and devices without kernels."""

import copy
import threading
from contextlib import nullcontext, suppress
from functools import cache

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fused_ntm
from fused_ntm import backends, functional, reference
from tests.support.comparison import list_tensors
from tests.support.ntm_cases import WEIGHT_LAUNCHERS, NTMCase


def test_use_backend_overlapping_in_two_threads_restores_default():
    entered, may_exit = threading.Event(), threading.Event()

    def hold_block():
        with fused_ntm.use_backend("reference"):
            entered.set()
            may_exit.wait(60)

    thread = threading.Thread(target=hold_block)
    with fused_ntm.use_backend("reference"):
        thread.start()
        assert entered.wait(60)
    backend_in_between = backends.requested_backend
    may_exit.set()
    thread.join()
    assert (backend_in_between, backends.requested_backend) == ("reference", "auto")


@pytest.mark.parametrize(
    ("exit_order", "expected"),
    [((0, 1, 2), ["cpu", "cpu", "auto"]), ((2, 0, 1), ["reference", "reference", "auto"])],
)
def test_use_backend_exited_out_of_order(exit_order, expected):
    blocks, backend_names = [fused_ntm.use_backend(name) for name in ("cpu", "reference", "cpu")], []
    for block in blocks:
        block.__enter__()
    for index in exit_order:
        blocks[index].__exit__(None, None, None)
        backend_names.append(backends.requested_backend)
    assert backend_names == expected


def test_use_backend_in_compiled_function_has_no_graph_break():
    def read_on_reference(memory, weights):
        with fused_ntm.use_backend("reference"):
            return functional.read(memory, weights)

    arguments = torch.randn(1, 3, 2), torch.randn(1, 3)
    actual = torch.compile(read_on_reference, fullgraph=True, backend="eager")(*arguments)
    assert torch.equal(actual, reference.read(*arguments))
    assert backends.requested_backend == "auto"


@pytest.mark.parametrize("use_context_fn", [False, True])
def test_checkpoint_recomputes_on_forced_backend(use_context_fn):
    ntm = fused_ntm.NTM(3, 2, hidden_size=4, memory_size=(5, 2))
    input = torch.randn(3, 2, 3, requires_grad=True)

    def run_ntm(input):
        with nullcontext() if use_context_fn else fused_ntm.use_backend("reference"):
            return ntm(input)[0]

    def make_contexts():
        return fused_ntm.use_backend("reference"), fused_ntm.use_backend("reference")

    options = {"context_fn": make_contexts} if use_context_fn else {}
    actual = torch.autograd.grad(checkpoint(run_ntm, input, use_reentrant=False, **options).sum(), input)
    with fused_ntm.use_backend("reference"):
        expected = torch.autograd.grad(ntm(input)[0].sum(), input)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def clear_probes(monkeypatch):
    for name in ("_probe_device", "_probe_import"):
        monkeypatch.setattr(backends, name, cache(getattr(backends, name).__wrapped__))


@pytest.mark.skipif(not backends.HAS_TRITON, reason="needs Triton")
@pytest.mark.filterwarnings("ignore:fused-ntm runs its slow reference")
@pytest.mark.parametrize(
    ("capability", "hip_version", "expected"),
    [
        ((7, 5), None, "reference"),
        ((6, 1), None, "reference"),
        ((8, 0), None, "triton"),
        ((9, 4), "6.4", "triton"),
    ],
)
def test_auto_avoids_triton_on_an_unsupported_gpu(capability, hip_version, expected, monkeypatch):
    with FakeTensorMode():
        tensor = torch.empty(1, device="cuda:0")
    clear_probes(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip_version)
    assert backends.select_backend(tensor) == expected
    assert ("compute capability 8.0" in backends.get_selection_reason(tensor)) == (expected == "reference")
    assert backends.resolve_backend("triton", tensor) == "triton"


@pytest.mark.filterwarnings("ignore:fused-ntm runs its slow reference")
def test_exported_program_falls_back_to_reference_without_kernels(monkeypatch):
    ntm, input = fused_ntm.NTM(3, 2, hidden_size=4, memory_size=(5, 2)), torch.randn(3, 2, 3)
    program = torch.export.export(copy.deepcopy(ntm), (input,)).module()
    assert "fused_ntm.ntm_sequence" in program.code
    expected = list_tensors(ntm(input))
    expected_grad = torch.autograd.grad(expected[0].sum(), ntm.heads.weight)
    clear_probes(monkeypatch)
    monkeypatch.setitem(backends._PACKAGES, "cpu", "a_missing_package")
    monkeypatch.setattr(backends, "load_backend", None)
    actual = list_tensors(program(input))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual[0].sum(), program.heads.weight), expected_grad)
    with torch.inference_mode():
        torch.testing.assert_close(list_tensors(program(input)), expected)


def test_use_backend_nests_and_restores_after_exception():
    def get_backend_name():
        return fused_ntm.explain(functional.read, torch.ones(1)).backend

    with fused_ntm.use_backend("reference"):
        with suppress(KeyError), fused_ntm.use_backend("cpu"):
            assert get_backend_name() == "cpu"
            raise KeyError
        assert get_backend_name() == "reference"
    with pytest.raises(ValueError, match="got 'cuda'"), fused_ntm.use_backend("cuda"):
        pass
    assert "auto" in fused_ntm.explain(functional.read, torch.ones(1)).reason


def test_backward_uses_backend_of_forward(backend, launches):
    ntm, input = NTMCase().make_layer(backend.device), torch.randn(1, 1, 3, device=backend.device)
    fused_output, _ = ntm(input)
    with fused_ntm.use_backend("reference"):
        reference_output, _ = ntm(input)
        fused_output.sum().backward()
    reference_output.sum().backward()
    assert [name for name in launches if name not in WEIGHT_LAUNCHERS] == [
        "launch_ntm_forward",
        "launch_ntm_backward",
    ]


def test_unavailable_forced_backend_raises(monkeypatch):
    ntm, input = NTMCase().make_layer(), torch.randn(3, 2, 3)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for installed, message in ((True, "needs CUDA tensors.*TRITON_INTERPRET"), (False, "not installed")):
        monkeypatch.setattr(fused_ntm.backends, "HAS_TRITON", installed)
        with fused_ntm.use_backend("triton"), pytest.raises(RuntimeError, match=message):
            ntm(input)
