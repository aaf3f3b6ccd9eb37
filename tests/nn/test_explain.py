"""`explain` for NTMs and functions. test_rnn_dispatch.py covers the recurrent layers."""

import pickle

import pytest
import torch
from torch import nn

import fused_ntm
from fused_ntm import functional
from tests.support.ntm_cases import NTMCase


def test_explain_names_backend_without_launching(backend, launches):
    ntm, input = NTMCase().make_layer(backend.device), torch.randn(3, 2, 3, device=backend.device)
    cell = NTMCase().make_layer(backend.device, fused_ntm.NTMCell)
    actual = fused_ntm.explain(ntm, input, None, lengths=[1, 3])
    forced = "forced by use_backend or FUSED_NTM_BACKEND"
    assert actual == f"{backend.name}: the whole sequence in one fused launch ({forced})"
    assert pickle.loads(pickle.dumps(actual)).reason == forced
    assert fused_ntm.explain(cell, input[0]).backend == backend.name
    assert fused_ntm.explain(functional.read, input) == f"{backend.name}: one fused launch ({forced})"
    assert not launches


def test_explain_auto_selection():
    ntm, input, explanations = NTMCase().make_layer(), torch.randn(3, 2, 3), []
    assert fused_ntm.explain(ntm, input).reason == "auto's choice for cpu tensors"
    assert fused_ntm.explain(ntm, input).backend == "cpu"
    assert fused_ntm.explain(NTMCase().make_layer("meta"), input.to("meta")).backend == "reference"
    torch.func.vmap(lambda input: explanations.append(fused_ntm.explain(ntm, input)) or input)(input)
    assert explanations[0].backend == "reference"
    assert "torch.func" in explanations[0].reason


def test_explain_rejects_foreign_layer_and_non_tensor_input():
    with pytest.raises(TypeError, match="layer must be a fused_ntm layer or function, got RNN"):
        fused_ntm.explain(nn.RNN(3, 4), torch.randn(2, 3))
    with pytest.raises(TypeError, match="input must be a tensor"):
        fused_ntm.explain(functional.read, [1.0])
