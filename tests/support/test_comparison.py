"""The comparison helper rejects each way in which a result can be wrong."""

import math

import pytest
import torch
from torch import nn, ones, tensor, zeros
from torch.nn.utils.rnn import pack_sequence

from tests.support.comparison import assert_close, list_tensors, make_grad_outputs, run_forward_backward


@pytest.mark.parametrize("rtol", [None, 1e-3])
@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        pytest.param([ones(2), 1.002 * ones(2)], [ones(2), ones(2)], id="value"),
        pytest.param(tensor([1, math.nan]), ones(2), id="nan"),
        pytest.param(ones(2), tensor([1, math.inf]), id="infinity"),
        pytest.param(1e-4 * ones(2), zeros(2), id="zero"),
        pytest.param(ones(1, 2), ones(2), id="shape"),
        pytest.param(ones(2).double(), ones(2), id="dtype"),
        pytest.param(ones(2, device="meta"), ones(2), id="device"),
        pytest.param([ones(2)], [ones(2), ones(2)], id="count"),
        pytest.param({"a": ones(2)}, {"b": ones(2)}, id="key"),
        pytest.param([], [], id="empty"),
    ],
)
def test_assert_close_rejects_mismatch(actual, expected, rtol):
    with pytest.raises(AssertionError):
        assert_close(actual, expected, rtol)


def test_assert_close_adds_rtol_and_atol():
    expected = {"a": tensor([3.0, 4.0], dtype=torch.float64), "b": zeros(0)}
    actual = {"b": zeros(0), "a": tensor([3.0, 5.0])}
    assert_close(actual, expected, rtol=0.1, atol=0.5)
    for rtol, atol in (0.09, 0.5), (0.1, 0.49):
        with pytest.raises(AssertionError, match=r"tensor\['a'\] has a relative error"):
            assert_close(actual, expected, rtol, atol)


def test_list_tensors_takes_packed_data():
    packed, state = pack_sequence([ones(2)]), zeros(1)
    assert [*map(id, list_tensors([packed, None, {"state": (state, 3)}]))] == [id(packed.data), id(state)]


def test_run_forward_backward_returns_input_and_parameter_gradients():
    linear, input = nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
    (grad,) = make_grad_outputs([output := linear(input)])
    expected = [output, grad @ linear.weight, grad.T @ input, grad.sum(0)]
    assert_close(run_forward_backward(linear, input), expected)
    assert_close(run_forward_backward(linear.forward, input=input, grad_outputs=[grad]), expected)
