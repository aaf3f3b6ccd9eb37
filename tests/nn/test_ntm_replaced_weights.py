"""An NTM uses a replaced weight or child module, before or after its first call."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize, prune

import fused_ntm
from tests.support.comparison import assert_close, compute_loss, list_tensors
from tests.support.ntm_cases import TOLERANCES, NTMCase

RTOL = TOLERANCES[torch.float32]
CASE = NTMCase("lstm", "randomized")
NAMES = [name for name, _ in CASE.make_layer().named_parameters()]


class Halve(nn.Module):
    def forward(self, weight):
        return weight / 2


def set_instance_attribute(module, name):
    object.__setattr__(module, name, getattr(module, name) / 2)


def delete_and_assign(module, name):
    weight = getattr(module, name)
    delattr(module, name)
    setattr(module, name, weight / 2)


def set_parameter_entry(module, name):
    module._parameters[name] = getattr(module, name) / 2


def set_data(module, name):
    getattr(module, name).data = getattr(module, name).data / 2


def register_parametrization(module, name):
    parametrize.register_parametrization(module, name, Halve())


def set_class_property(module, name):
    weight = property(lambda self: self._parameters[name] / 2)
    module.__class__ = type("Subclass", (type(module),), {name: weight})


def prune_then_update(module, name):
    """Only the forward pre-hook brings the attribute up to date."""
    prune.identity(module, name)
    getattr(module, f"{name}_orig").data /= 2


def weight_norm_then_update(module, name):
    nn.utils.weight_norm(module, name, None)
    getattr(module, f"{name}_g").data /= 2


def resolve_attribute(ntm, name):
    path, _, attribute = name.rpartition(".")
    return ntm.get_submodule(path), attribute


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "halve",
    [
        set_instance_attribute,
        delete_and_assign,
        set_parameter_entry,
        set_data,
        register_parametrization,
        set_class_property,
        prune_then_update,
        weight_norm_then_update,
    ],
)
@pytest.mark.parametrize("method", ["__call__", "trace", "cell", "initial_state"])
def test_each_replaced_weight_is_used(method, halve):
    original = CASE.make_layer(layer_class=fused_ntm.NTMCell if method == "cell" else fused_ntm.NTM)
    input = {"cell": torch.randn(2, 3), "initial_state": 2}.get(method, torch.randn(2, 2, 3))

    def call_method(ntm):
        return list_tensors(getattr(ntm, "__call__" if method == "cell" else method)(input))

    for name in NAMES:
        ntm, ntm_copy = copy.deepcopy(original), copy.deepcopy(original)
        call_method(ntm)
        halve(*resolve_attribute(ntm, name))
        ntm_copy.get_parameter(name).data /= 2
        assert_close(call_method(ntm), call_method(ntm_copy), RTOL)


@pytest.mark.parametrize("batch_size", [2, 200])
def test_gradients_reach_non_parameter_weights(batch_size):
    """Hand-written MAML and the replicas of `nn.DataParallel` both set such attributes."""
    ntm, input = CASE.make_layer(), torch.randn(2, batch_size, 3)
    ntm(input)
    parameters = dict(ntm.named_parameters())

    def append_gradients(results):
        return [
            *list_tensors(results),
            *torch.autograd.grad(compute_loss(results), list(parameters.values())),
        ]

    with fused_ntm.use_backend("reference"):
        expected = append_gradients(functional_call(ntm, {k: v / 2 for k, v in parameters.items()}, input))
    actual = functional_call(ntm, {name: value / 2 for name, value in parameters.items()}, input)
    assert_close(append_gradients(actual), expected, RTOL)

    replica = ntm._replicate_for_data_parallel()
    for name, child in ntm.named_children():
        setattr(replica, name, child._replicate_for_data_parallel())
    for name, parameter in parameters.items():
        setattr(*resolve_attribute(replica, name), parameter / 2)
    assert_close(append_gradients(replica(input)), expected, RTOL)

    for name in parameters:
        set_instance_attribute(*resolve_attribute(ntm, name))
    assert_close(append_gradients(ntm(input)), expected, RTOL)


@pytest.mark.parametrize("name", ["controller.weight_hh_l0", "controller.initial_cell", "initial_weights"])
def test_spectral_norm_trains_for_several_steps(name):
    ntm, input = CASE.make_layer(), torch.randn(2, 2, 3)
    module, attribute = resolve_attribute(ntm, name)
    nn.utils.spectral_norm(module, attribute)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(ntm(input)[0].sum(), getattr(module, f"{attribute}_orig"))
        assert gradient.any()


class HalvedInLinear(torch.Tensor):
    """Like a quantized weight, whose bytes are not its values."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is nn.functional.linear:
                args = args[0], args[1] / 2, *args[2:]
            return function(*args, **kwargs or {})


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("name", ["controller.weight_hh_l0", "heads.weight", "output.weight"])
def test_operators_of_a_tensor_subclass_are_used(name, has_hook):
    ntm, input = CASE.make_layer(), torch.randn(2, 64, 3)
    ntm_copy = copy.deepcopy(ntm)
    ntm(input)
    module, attribute = resolve_attribute(ntm, name)
    module._parameters[attribute] = getattr(module, attribute).as_subclass(HalvedInLinear)
    if has_hook:
        ntm.controller.register_forward_hook(lambda *_: None)
    elif name != "output.weight":
        assert "tensor subclass" in fused_ntm.explain(ntm, input).reason
    ntm_copy.get_parameter(name).data /= 2
    assert_close(list_tensors(ntm(input)), list_tensors(ntm_copy(input)), RTOL)


@pytest.mark.parametrize("name", ["controller", "heads", "output"])
@pytest.mark.parametrize("override", ["subclass", "class attribute", "instance attribute"])
def test_replaced_forward_of_a_child_is_called(override, name, monkeypatch):
    ntm, input, calls = CASE.make_layer(), torch.randn(2, 64, 3), []
    ntm(input)
    child = getattr(ntm, name)
    original_forward = type(child).forward

    def forward(self, *arguments):
        calls.append(self)
        return original_forward(self, *arguments)

    if override == "class attribute":
        monkeypatch.setattr(type(child), "forward", forward)
    elif override == "subclass":
        child.__class__ = type("Subclass", (type(child),), {"forward": forward})
    else:
        child = copy.deepcopy(child)
        child.forward = forward.__get__(child)
        object.__setattr__(ntm, name, child)
    ntm(input)
    assert calls.count(child) == (1 if name == "output" else 2)


def test_replaced_initial_state_method_of_the_controller_is_called():
    ntm, input = CASE.make_layer(), torch.randn(2, 2, 3)
    state = ntm.initial_state(2)._replace(controller=(torch.ones(2, 1, 6),) * 2)
    expected = list_tensors(ntm(input, state))
    ntm.controller.initial_state = lambda batch_size: state.controller
    assert_close(list_tensors(ntm(input)), expected, RTOL)
