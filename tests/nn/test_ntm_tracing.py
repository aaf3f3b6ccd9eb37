"""`torch.fx`, `torch.jit.script`, pickling and copying of models that hold an NTM or call a function."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn

import fused_ntm
from fused_ntm.functional import lstm_cell, read
from tests.support.comparison import assert_close, list_tensors
from tests.support.ntm_cases import NTMCase


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.ntm, self.cell = NTMCase().make_layer(), NTMCase().make_layer(layer_class=fused_ntm.NTMCell)
        self.lstm = nn.LSTMCell(3, 4)

    def forward(self, input):
        output, state = self.ntm(input, self.ntm.initial_state(2), lengths=[1, 2])
        step, state = self.cell(input=input[0], state=state.detach())
        weights = self.ntm.trace(input, reset=input[..., 0] > 0).write_weights[-1]
        h, _ = lstm_cell(input[0], (step, step), self.lstm.weight_ih, self.lstm.weight_hh)
        return output, h, read(state.memory, weights=weights)


class NTMModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.ntm = NTMCase().make_layer()

    def forward(self, input):
        return self.ntm(input)[0]


class ReadModel(nn.Module):
    def forward(self, memory, weights):
        return fused_ntm.functional.read(memory, weights)


def test_symbolic_trace_records_leaf_calls():
    model, input = Model(), torch.randn(5, 2, 3)
    traced = fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.find_nodes(op="call_module")] == ["ntm", "cell"]
    assert {lstm_cell, read} <= {node.target for node in traced.graph.nodes}
    for module in (traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert_close(module(input), model(input), 0)


def test_symbolic_trace_applies_a_hook_once():
    model, input = NTMModel(), torch.randn(5, 2, 3)
    model.ntm.register_forward_pre_hook(lambda _, arguments: 2 * arguments[0])
    assert_close([fx.symbolic_trace(model)(input)], [model(input)], 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("model", "name"), [(NTMModel, "NTM"), (ReadModel, "fused_ntm.functional.read")])
def test_script_error_names_the_alternatives(model, name):
    with pytest.raises(RuntimeError, match=f"does not support {name}: use torch.export"):
        torch.jit.script(model())


def test_model_is_pickled_and_copied_after_calls():
    model, input = Model(), torch.randn(5, 2, 3)
    expected = model(input)
    expected[0].sum().backward()
    for restored in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(list_tensors(restored(input)), expected, 0)
