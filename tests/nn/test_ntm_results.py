"""No result of an NTM or a function is a view, and each may be changed in place."""

import itertools

import pytest
import torch
from torch import nn

import fused_ntm
from fused_ntm import functional
from tests.support.comparison import assert_close, compute_loss, list_tensors
from tests.support.ntm_cases import NTMCase

FORMS = ["", "batch-first", "lengths", "packed batch-first", "unbatched", "cell", "cell unbatched"]


def assert_independent_results(call, leaves):
    """Doubling each result in place must equal doubling it out of place, in values and gradients."""
    leaf_values = [leaf.detach().clone() for leaf in leaves]
    expected = [2 * result for result in list_tensors(call())]
    expected_gradients = torch.autograd.grad(compute_loss(expected), leaves, materialize_grads=True)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            results = list_tensors(call())
            assert [index for index, result in enumerate(results) if result._is_view()] == []
            for result in results:
                result *= 2
        assert_close(results, expected, 1e-5)
        if mode is torch.enable_grad:
            gradients = torch.autograd.grad(compute_loss(results), leaves, materialize_grads=True)
            assert_close(gradients, expected_gradients, 1e-5)
        assert not any(result.detach_().requires_grad for result in results)
    assert_close(leaves, leaf_values, 0)


def assert_independent_ntm_results(case, device="cpu", modify=lambda ntm: None):
    ntm = case.make_layer(device, fused_ntm.NTMCell if case.has_option("cell") else fused_ntm.NTM)
    modify(ntm)
    (input, _), keywords = case.make_arguments(device)
    input = input[:, 0] if case.has_option("unbatched") else input
    input = input[0] if case.has_option("cell") else input
    call = ntm.trace if case.has_option("trace") and not case.has_option("cell") else ntm
    assert_independent_results(lambda: call(input, **keywords), list(ntm.parameters()))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dispatch_path", ["fused", "stepwise", "reference"])
def test_ntm_results_are_independent(dispatch_path, form):
    def add_hook(ntm):
        if dispatch_path == "stepwise":
            ntm.controller.register_forward_hook(lambda *_: None)

    with fused_ntm.use_backend("reference" if dispatch_path == "reference" else "cpu"):
        for options in ("", "trace no-output"):
            assert_independent_ntm_results(
                NTMCase("lstm", f"randomized {form} {options}", length=2), modify=add_hook
            )


@pytest.mark.parametrize("options", ["trace no-output batch-first", "cell unbatched"])
@pytest.mark.long
def test_ntm_results_are_independent_on_each_backend(options, backend):
    assert_independent_ntm_results(NTMCase("lstm", f"randomized {options}", length=2), backend.device)


@pytest.mark.parametrize("output", [nn.Identity(), nn.Sigmoid()], ids=str)
def test_result_of_replaced_output_projection_is_independent(output):
    assert_independent_ntm_results(
        NTMCase("lstm", "randomized trace"), modify=lambda ntm: setattr(ntm, "output", output)
    )


def test_results_are_independent_under_a_profiler():
    with torch.autograd.profiler.profile():
        assert_independent_ntm_results(NTMCase("lstm", "randomized trace batch-first"))


def test_state_of_a_cell_controller_is_independent():
    assert_independent_ntm_results(NTMCase(nn.RNNCell(3 + 5, 6), "randomized cell unbatched"))


def test_initial_and_selected_states_are_independent():
    ntm = NTMCase(options="randomized").make_layer()

    def make_states():
        state = ntm.initial_state(2)
        return state, state.select(0), state.select(slice(1))

    assert_independent_results(make_states, list(ntm.parameters()))


@pytest.mark.parametrize("name", functional.__all__)
def test_function_results_are_independent(name):
    for backend_name, heads in itertools.product(("cpu", "reference"), ((2, 3), (2,))):
        memory, vector, weights = (2, 7, 5), (*heads, 5), (*heads, 7)
        shapes = {
            "content_weights": [memory, vector, heads],
            "address": [memory, vector, heads, heads, (*heads, 3), heads, weights],
            "read": [memory, weights],
            "write": [memory, weights, vector, vector],
            "lstm_cell": [(2, 3), (2, 2, 4), (16, 3), (16, 4)],
            "gru_cell": [(2, 3), (2, 4), (12, 3), (12, 4)],
            "linear": [(2, 3), (4, 3), (4,)],
        }[name]
        leaves = [torch.rand(shape, requires_grad=True) for shape in shapes]

        def call_function(leaves=leaves):
            state = leaves[1].unbind() if name == "lstm_cell" else leaves[1]
            return getattr(functional, name)(leaves[0], state, *leaves[2:])

        with fused_ntm.use_backend(backend_name):
            assert_independent_results(call_function, leaves)
