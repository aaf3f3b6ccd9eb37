"""The dispatch of a drop-in layer between torch's kernel and the fused one, as `explain` reports it."""

from unittest import mock

import pytest
import torch
from torch.nn.utils.parametrize import register_parametrization
from torch.nn.utils.rnn import pack_sequence

import fused_ntm
from fused_ntm.nn import rnn_dispatch
from tests.support.rnn_cases import RNNCase


def get_verified_backend(layer, *arguments, **keywords):
    """The backend that `explain` names, after checking that the call is dispatched to it."""
    backend, torch_class = fused_ntm.explain(layer, *arguments, **keywords).backend, type(layer).__base__
    with mock.patch.object(
        torch_class, "forward", autospec=True, side_effect=torch_class.forward
    ) as torch_forward:
        layer(*arguments, **keywords)
    assert torch_forward.called == (backend == "torch")
    return backend


@pytest.fixture
def torch_is_faster(monkeypatch):
    monkeypatch.setattr(rnn_dispatch, "is_fused_faster_on_cpu", lambda *_: False)


@pytest.mark.parametrize(
    "case",
    [
        RNNCase("GRU", 64, length=100, batch_size=16),
        RNNCase("GRU", 128, "batch-first", length=100, batch_size=1),
        RNNCase("LSTM", 64, length=100, batch_size=2),
        RNNCase("LSTM", 128, "bidirectional packed", length=50, batch_size=16),
    ],
    ids=str,
)
def test_auto_selects_fused_kernel_where_faster(case):
    """The benchmarks report these sizes, so the heuristic must select the fused kernel."""
    assert get_verified_backend(case.make_layer(), *case.make_arguments()[0]) == "cpu"


@pytest.mark.parametrize(
    "case",
    [RNNCase("LSTM", 4), RNNCase("LSTM", 4, "packed", batch_size=5), RNNCase("GRU", 4, dtype=torch.float64)],
    ids=str,
)
def test_cpu_heuristic_ignores_batch_first(case):
    queries = []
    for is_fused_faster, backend, order in ((True, "cpu", ""), (False, "torch", " batch-first")):
        ordered = case._replace(options=case.options + order)
        with mock.patch.object(
            rnn_dispatch, "is_fused_faster_on_cpu", return_value=is_fused_faster
        ) as predicate:
            assert get_verified_backend(ordered.make_layer(), *ordered.make_arguments()[0]) == backend
        queries.append(predicate.call_args)
    assert queries[0] == queries[1]


@pytest.mark.usefixtures("torch_is_faster")
@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
def test_only_eager_auto_calls_dispatch_to_torch(name):
    layer, input, backend_names = getattr(fused_ntm, name)(3, 4), torch.randn(2, 3), []
    assert get_verified_backend(layer, input) == "torch"
    for backend_name in ("cpu", "reference"):
        with fused_ntm.use_backend(backend_name):
            assert get_verified_backend(layer, input) == backend_name
    torch.func.vmap(lambda input: backend_names.append(get_verified_backend(layer, input)) or input)(
        input[None]
    )
    assert backend_names == ["reference"]
    assert "torch.ops.fused_ntm" in torch.export.export(layer, (input,)).graph_module.code


@pytest.mark.usefixtures("torch_is_faster")
def test_reset_is_always_fused():
    assert (
        get_verified_backend(fused_ntm.LSTM(3, 4), torch.randn(2, 3), reset=torch.tensor([True, False]))
        == "cpu"
    )


@pytest.mark.usefixtures("torch_is_faster")
def test_invalid_shapes_raise_before_onednn():
    case = RNNCase("LSTM", 4, "bidirectional", num_layers=2)
    layer, ((input, _), _) = case.make_layer(), case.make_arguments()
    with pytest.raises(RuntimeError, match="Expected 3, got 7"):
        layer(pack_sequence([torch.zeros(2, 7)] * 2))
    with pytest.raises(RuntimeError, match=r"Expected hidden\[0\] size"):
        layer(pack_sequence([torch.zeros(2, 3)] * 2), (torch.zeros(4, 1, 4),) * 2)
    layer.weight_ih_l1_reverse.data = torch.zeros(16, 4)
    with pytest.raises(ValueError, match=r"weight_ih_l1_reverse must have shape \[16, 8\], got \[16, 4\]"):
        layer(input)


@pytest.mark.usefixtures("torch_is_faster")
def test_torch_path_evaluates_parametrization_as_often_as_torch():
    runs = []
    for layer_class in (fused_ntm.LSTM, torch.nn.LSTM):
        torch.manual_seed(1)
        layer = register_parametrization(layer_class(3, 4), "weight_hh_l0", torch.nn.Dropout())
        runs.append(layer(torch.ones(5, 3))[0])
    assert torch.equal(*runs)


def test_other_devices_dispatch_to_torch():
    assert (
        get_verified_backend(fused_ntm.GRU(3, 4, device="meta"), torch.empty(9, 1, 3, device="meta"))
        == "torch"
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace_records_torch_op():
    graph = str(torch.jit.trace(fused_ntm.GRU(3, 4), torch.randn(50, 1, 3)).graph)
    assert "aten::gru" in graph


@pytest.mark.parametrize(("hidden_size", "message"), [(200, "whole sequence"), (1025, "launch per step")])
def test_explain_reports_per_step_kernel(hidden_size, message, backend):
    layer, input = (
        fused_ntm.LSTM(3, hidden_size, device=backend.device),
        torch.zeros(2, 3, device=backend.device),
    )
    assert (message if backend.name == "triton" else "whole sequence") in fused_ntm.explain(
        layer, input
    ).route
