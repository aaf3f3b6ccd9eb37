"""`convert` and `revert` change only the classes of modules."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fused_ntm
from tests.support.comparison import assert_close, get_tolerance, list_tensors, run_forward_backward

RTOL = get_tolerance(torch.float32)


@pytest.fixture(autouse=True)
def _force_cpu_backend():
    with fused_ntm.use_backend("cpu"):
        yield


def is_fused(result):
    """Whether the autograd graph of ``result`` holds a fused op."""
    nodes = [list_tensors(result)[0].grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return any(node.name().startswith(("RnnLayer", "LstmCell", "GruCell")) for node in nodes)


class TorchSubclass(nn.LSTM):
    pass


class FusedSubclass(fused_ntm.GRU):
    pass


def test_convert_nested_shared_and_subclassed_modules():
    shared = nn.GRU(3, 4)
    others = nn.ModuleList([nn.RNN(3, 4), TorchSubclass(3, 4), FusedSubclass(3, 4), nn.Linear(3, 4)])
    parametrizations.weight_norm(others[1], "weight_hh_l0")
    layers = [nn.LSTM(3, 4), shared, nn.LSTMCell(3, 4), nn.GRUCell(3, 4)]
    model = nn.Sequential(nn.ModuleDict({"nested": nn.ModuleList(layers)}), shared, others)
    types, parameters = [type(module) for module in model.modules()], list(model.parameters())
    other_types, rng_state = [type(module) for module in others], torch.get_rng_state()

    for _ in range(2):
        assert fused_ntm.convert(model) is model
        assert [type(layer) for layer in layers] == [
            fused_ntm.LSTM,
            fused_ntm.GRU,
            fused_ntm.LSTMCell,
            fused_ntm.GRUCell,
        ]
        assert [type(module) for module in others] == other_types
    assert model[1] is model[0]["nested"][1]
    assert fused_ntm.revert(model) is model
    assert [type(module) for module in model.modules()] == types
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("function", [fused_ntm.convert, fused_ntm.revert])
def test_convert_rejects_non_module(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
        function(nn.GRU(3, 4).state_dict())


def test_optimizer_state_survives_convert_and_revert():
    def train_layer(layer, converters):
        optimizer, losses = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9), []
        for converter in converters:
            optimizer.zero_grad()
            losses.append(converter(layer)(input)[0].square().sum())
            losses[-1].backward()
            optimizer.step()
        return [*losses, *layer.parameters()]

    layer, input = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    expected = train_layer(copy.deepcopy(layer), [fused_ntm.revert] * 4)
    actual = train_layer(layer, [fused_ntm.revert, fused_ntm.convert, fused_ntm.convert, fused_ntm.revert])
    assert_close(actual, expected, RTOL)


def register_hooks(layer, name):
    layer.register_forward_pre_hook(lambda _, arguments: (2 * arguments[0],))
    layer.register_forward_hook(lambda _, arguments, result: list_tensors(result)[0] + 1)
    getattr(layer, name).register_hook(lambda grad: 3 * grad)


def apply_weight_dropout(layer, name):
    """As in AWD-LSTM: the parameter is renamed, and each call sets a dropped copy under the old name."""
    layer.raw = getattr(layer, name)
    delattr(layer, name)
    layer.register_forward_pre_hook(
        lambda layer, _: setattr(layer, name, torch.dropout(layer.raw, 0.5, True))
    )


def prune_weight(layer, name):
    prune.l1_unstructured(layer, name, 0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU, nn.GRUCell])
@pytest.mark.parametrize(
    "wrap",
    [
        register_hooks,
        apply_weight_dropout,
        prune_weight,
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.orthogonal,
    ],
)
def test_convert_keeps_hooks_and_reparametrizations(layer_class, wrap):
    def run_layer():
        torch.manual_seed(1)
        return run_forward_backward(layer, input)

    layer, input = layer_class(3, 4), torch.randn(5, 3)
    wrap(layer, "weight_hh" if layer_class is nn.GRUCell else "weight_hh_l0")
    run_layer()
    for converter in (fused_ntm.convert, fused_ntm.revert):
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter *= 0.75
        before = run_layer()
        converter(layer)
        after = run_layer()
        assert is_fused(after) == (converter is fused_ntm.convert)
        assert_close(after, before, RTOL)


def test_convert_parametrized_layer_then_remove_parametrization():
    layer = parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0")
    layer_copy = copy.deepcopy(layer)
    fused_ntm.convert(layer)
    assert not isinstance(layer_copy, fused_ntm.LSTM)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is fused_ntm.LSTM
    input = torch.randn(5, 3)
    assert_close(list_tensors(layer(input)), list_tensors(layer_copy(input)), RTOL)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
def test_bound_forward_works_after_revert(name):
    layer, input = getattr(fused_ntm, name)(3, 4), torch.randn(1, 3)
    forward = layer.forward
    fused_ntm.revert(layer)
    for backend_name in ("auto", "cpu"):
        with fused_ntm.use_backend(backend_name):
            assert_close(list_tensors(forward(input)), list_tensors(layer(input)), RTOL)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = fused_ntm.GRU(3, 4)

    def forward(self, input):
        return self.layer(input)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_reverted_model_does_not_depend_on_fused_ntm():
    model, input = Model(), torch.randn(5, 2, 3)
    expected = list_tensors(model(input))
    torch.save(fused_ntm.revert(model).layer, file := io.BytesIO())
    assert b"fused_ntm" not in file.getvalue()
    assert_close(list_tensors(torch.jit.script(model)(input)), expected, RTOL)
