"""`patch_torch` runs torch's layers on the fused kernels, and torch's tools give the same results."""

import copy
import io
import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_ntm
from fused_ntm.benchmark.measurement import use_case_settings
from fused_ntm.nn import patch
from tests.support.comparison import assert_close, get_tolerance, list_tensors, run_forward_backward
from tests.support.parameters import long_if_interpreted
from tests.support.rnn_cases import RNNCase

RTOL = get_tolerance(torch.float32)
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:LSTM with projections is not supported with oneDNN"
)
UNUSED_SIZES = itertools.count(70)


def count_fused_calls(launches, function, *arguments):
    launches.clear()
    function(*arguments)
    return launches.count("launch_rnn_forward")


@pytest.fixture
def cpu_launches(monkeypatch):
    """A "launch_rnn_forward" for each fused layer that runs on the CPU."""
    kernels, names = fused_ntm.backends.load_backend("cpu"), []
    launcher = kernels.launch_rnn_forward
    monkeypatch.setattr(
        kernels, "launch_rnn_forward", lambda *args: names.append("launch_rnn_forward") or launcher(*args)
    )
    return names


@pytest.mark.parametrize(
    "case",
    [
        RNNCase("LSTM", 5, "bidirectional batch-first state", num_layers=2),
        RNNCase("LSTM", 6, "bidirectional packed state", proj_size=4, batch_size=3),
        RNNCase("GRU", 5, "packed sorted no-bias", torch.float64, batch_size=3),
        RNNCase("GRU", 5, "state"),
    ],
    ids=str,
)
@long_if_interpreted
def test_patched_layer_matches_torch(case, backend, launches):
    layer, (arguments, _) = (
        fused_ntm.revert(case.make_layer(backend.device)),
        case.make_arguments(backend.device),
    )
    expected = run_forward_backward(layer, *arguments)
    assert not launches
    with fused_ntm.patch_torch():
        assert fused_ntm.explain(layer, *arguments).backend == backend.name
        actual = run_forward_backward(layer, *arguments)
        with torch.inference_mode():
            inference = list_tensors(layer(*arguments))
    assert (launches.count("launch_rnn_forward"), launches.count("launch_rnn_backward")) == (
        2 * case.num_layers,
        case.num_layers,
    )
    assert_close(actual + inference, expected + expected[: len(inference)], get_tolerance(case.dtype))
    assert fused_ntm.explain(layer, *arguments).backend == "torch"


class Subclass(nn.GRU):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4, batch_first=True), nn.GRU(4, 5, 2, batch_first=True)

    def forward(self, input):
        return self.gru(self.lstm(input)[0])[0]


def test_subclass_script_and_compiled_caller_are_fused(cpu_launches):
    model, input = Model(), torch.randn(2, 9, 3)
    scripted, compiled = torch.jit.script(model), torch.compile(model, backend="eager")
    with fused_ntm.patch_torch(), warnings.catch_warnings(action="error", category=UserWarning):
        assert count_fused_calls(cpu_launches, Subclass(3, 4), input) == 1
        for module in (scripted, scripted, scripted, compiled):  # TorchScript optimizes after two calls
            assert count_fused_calls(cpu_launches, module, input) == 3
        actual = [run_forward_backward(module, input) for module in (scripted, compiled)]
    for tensors in actual:
        assert_close(tensors, run_forward_backward(model, input), RTOL)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_calls_dispatched_to_torch_are_bit_identical(mode, cpu_launches):
    layer, input = nn.LSTM(3, 8), torch.randn(20, 64, 3)
    with mode():
        expected = list_tensors(layer(input))
        with fused_ntm.patch_torch():
            assert_close(list_tensors(layer(input)), expected, 0)
    assert not cpu_launches


@pytest.mark.parametrize("layer_name", ["LSTM", "GRU"])
def test_autocast_and_dropout_match_fused_layer(layer_name):
    layer, input, runs = getattr(fused_ntm, layer_name)(3, 4, 2, dropout=0.5), torch.randn(9, 2, 3), []
    with fused_ntm.patch_torch(), fused_ntm.use_backend("cpu"), torch.autocast("cpu", torch.bfloat16):
        for module in (layer, fused_ntm.revert(copy.deepcopy(layer))):
            torch.manual_seed(1)
            runs.append(run_forward_backward(module, input))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_patches_nest_and_end_in_any_order(cpu_launches):
    layer, input = nn.GRU(3, 4), torch.randn(9, 2, 3)
    first = fused_ntm.patch_torch()
    with fused_ntm.patch_torch():
        first.remove()
        first.remove()
        assert count_fused_calls(cpu_launches, layer, input) == 1
        output = layer(input)[0]
    assert count_fused_calls(cpu_launches, layer, input) == 0
    output.sum().backward()
    with pytest.raises(KeyError), fused_ntm.patch_torch():
        raise KeyError
    assert count_fused_calls(cpu_launches, layer, input) == 0


def test_benchmark_baselines_are_not_patched(cpu_launches):
    layer, input = nn.GRU(3, 4), torch.randn(9, 2, 3)
    with fused_ntm.patch_torch():
        with use_case_settings(SimpleNamespace(thread_count=1, backward=True, on_gpu=False)):
            assert count_fused_calls(cpu_launches, layer, input) == 0
        assert count_fused_calls(cpu_launches, layer, input) == 1


def test_forced_backend_overrides_a_cached_choice_of_torch(cpu_launches):
    layer, input = nn.LSTM(3, 8), torch.randn(20, 64, 3)
    with fused_ntm.patch_torch():
        assert [count_fused_calls(cpu_launches, layer, input) for _ in range(2)] == [0, 0]
        assert count_fused_calls(cpu_launches, layer, input[:, :2]) == 1
        with fused_ntm.use_backend("cpu"):
            assert count_fused_calls(cpu_launches, layer, input) == 1


def test_removal_in_the_only_thread_restores_the_dispatch_table(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    with fused_ntm.patch_torch():
        assert "AutogradCPU" in torch._C._dispatch_dump("aten::gru.input")
    assert "AutogradCPU" not in torch._C._dispatch_dump("aten::gru.input")
    assert patch._library is None


def test_threads_patch_and_unpatch_while_others_compute():
    def run_model(index):
        with fused_ntm.patch_torch() if index % 2 else nullcontext(), torch.inference_mode(index % 3 == 0):
            return model(input)

    model, input = Model(), torch.randn(2, 9, 3)
    with fused_ntm.patch_torch():
        expected = model(input)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run_model, range(200))), [expected] * 200, RTOL)
    assert not patch.is_patched()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_and_second_derivatives(use_reentrant):
    def compute_derivatives():
        input.grad = None
        checkpoint(model, input, use_reentrant=use_reentrant).square().sum().backward()
        (gradient,) = torch.autograd.grad(model(input).square().sum(), input, create_graph=True)
        return [input.grad, *torch.autograd.grad(gradient.square().sum(), input)]

    model, input = Model().double(), torch.randn(2, 9, 3, dtype=torch.float64, requires_grad=True)
    expected = compute_derivatives()
    with fused_ntm.patch_torch():
        assert_close(compute_derivatives(), expected, get_tolerance(torch.float64))


def describe_call(function):
    try:
        return [tensor.shape for tensor in list_tensors(function())]
    except (RuntimeError, ValueError, IndexError) as error:
        return type(error), str(error).splitlines()[0]


def test_unusual_and_invalid_calls_match_torch():
    gru, input, h = nn.GRU(3, 4), torch.randn(9, 2, 3), torch.zeros(1, 2, 4)
    flags = True, 1, 0.0, False, False, False
    calls = [
        lambda: gru(input[:0]),
        lambda: gru(input[:, :0]),
        lambda: gru(input, h.double()),
        lambda: gru(PackedSequence(input[0], torch.tensor([1, 1]))),
        lambda: nn.GRU(3, 4, dtype=torch.complex64)(input.to(torch.complex64)),
        lambda: nn.GRU(3, 4, device="meta")(input.to("meta")),
        lambda: torch.gru(input, h, gru._flat_weights[:1], *flags),
        lambda: torch.gru(input, h, gru._flat_weights[:3], *flags),
        lambda: torch.gru(input, h, gru._flat_weights, True, 2, *flags[2:]),
        lambda: torch.gru(input[..., :2], h, gru._flat_weights, *flags),
        lambda: torch.lstm(input, (h,), nn.LSTM(3, 4).double()._flat_weights, *flags),
    ]
    for mode in (nullcontext, torch.inference_mode):
        with mode():
            expected = [*map(describe_call, calls)]
            with fused_ntm.patch_torch():
                assert [*map(describe_call, calls)] == expected


def export_program(model, input):
    program = torch.export.export(model, (input,))
    return program.graph_module.code, program.run_decompositions().graph_module.code


def export_without_decompositions(model, input):
    return torch.export.export(model, (input,)).run_decompositions({}).graph_module.code


def export_in_inference_mode(model, input):
    with torch.inference_mode():
        return export_program(model, input)


def export_strictly(model, input):
    with torch._dynamo.config.patch(allow_rnn=True):
        return torch.export.export(model, (input,), strict=True).graph_module.code


def compile_with_torchscript(model, input):
    layer = nn.Sequential(nn.GRU(3, next(UNUSED_SIZES)))  # TorchScript caches modules by their sizes
    return [node.kind() for node in torch.jit.script(layer).inlined_graph.nodes()]


def compute_expanded_weights_gradient(model, input):
    call_for_per_sample_grads(model.gru)(torch.randn(2, 3, 4))[0].sum().backward()
    return model.gru.weight_hh_l0.grad_sample.tolist()


def trace_with_fx(model, input):
    return torch.fx.symbolic_trace(model).code, make_fx(model)(input).code


def trace_with_torchscript(model, input):
    return [node.kind() for node in torch.jit.trace(model, input).inlined_graph.nodes()]


def count_flops(model, input):
    with FlopCounterMode(display=False) as counter:
        model(input).sum().backward()
    return counter.get_total_flops()


def quantize_model(model, input):
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.LSTM, nn.GRU})
    return repr(quantized), quantized(input).tolist()


def pickle_under_safe_globals(model, input):
    model(input)
    torch.save(model, file := io.BytesIO())
    assert b"fused_ntm" not in file.getvalue()
    with torch.serialization.safe_globals([Model, nn.LSTM, nn.GRU, set]):
        return repr(torch.load(io.BytesIO(file.getvalue())))


def compute_functional_gradient(model, input):
    return torch.func.grad(lambda input: model.gru(input)[0].sum())(input.repeat(1, 1, 2)[..., :4]).tolist()


def validate_with_opacus(model, input):
    validators = pytest.importorskip("opacus.validators")
    return [str(error) for error in validators.ModuleValidator.validate(model)]


def profile_with_thop(model, input):
    return pytest.importorskip("thop").profile(model, (input,), verbose=False)


def profile_with_ptflops(model, input):
    measure = pytest.importorskip("ptflops").get_model_complexity_info
    options = {"as_strings": False, "print_per_layer_stat": False}
    return [measure(model, (2, 3), backend=name, **options) for name in ("pytorch", "aten")]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "tool",
    [
        export_program,
        pytest.param(export_without_decompositions, marks=pytest.mark.long),
        pytest.param(export_in_inference_mode, marks=pytest.mark.long),
        export_strictly,
        compile_with_torchscript,
        compute_expanded_weights_gradient,
        trace_with_fx,
        trace_with_torchscript,
        count_flops,
        quantize_model,
        pickle_under_safe_globals,
        compute_functional_gradient,
        validate_with_opacus,
        profile_with_thop,
        profile_with_ptflops,
    ],
)
def test_tool_gives_the_same_result_during_and_after_the_patch(tool, monkeypatch):
    def run_tool():
        torch.manual_seed(1)
        return tool(Model(), torch.randn(2, 2, 3))

    monkeypatch.setattr(threading, "active_count", lambda: 1)  # so that removal unregisters the kernels
    fused_ntm.patch_torch().remove()
    expected = run_tool()
    assert expected
    with fused_ntm.patch_torch():
        assert run_tool() == expected
    assert run_tool() == expected


@pytest.mark.parametrize("counted_pass", ["forward", "backward"])
def test_checkpoint_with_a_dispatch_mode_around_one_pass(counted_pass):
    model, input = Model(), torch.randn(2, 9, 3, requires_grad=True)
    expected = torch.autograd.grad(model(input).sum(), input)
    with fused_ntm.patch_torch():
        with FlopCounterMode(display=False) if counted_pass == "forward" else nullcontext():
            loss = checkpoint(model, input, use_reentrant=False).sum()
        with FlopCounterMode(display=False) if counted_pass == "backward" else nullcontext():
            loss.backward()
    torch.testing.assert_close((input.grad,), expected)


def test_disabling_onednn_changes_a_cached_dispatch(cpu_launches, monkeypatch):
    layer, input = nn.LSTM(3, 8), torch.randn(20, 64, 3)
    with fused_ntm.patch_torch():
        assert count_fused_calls(cpu_launches, layer, input) == 0
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        assert count_fused_calls(cpu_launches, layer, input) == 1


def test_enable_grad_inside_inference_mode_records_nothing(cpu_launches):
    layer, input = nn.GRU(3, 4), torch.randn(9, 2, 3)
    with fused_ntm.patch_torch():
        expected = layer(input)[0]
        with torch.inference_mode(), torch.enable_grad():
            actual = layer(input)[0]
    assert len(cpu_launches) == 2
    assert not actual.requires_grad
    torch.testing.assert_close(actual, expected)
