"""`NTMState`, and `NTMCell`, which takes and returns one at each step."""

import sys

import pytest
import torch

import fused_ntm
from tests.support.comparison import assert_close, compute_loss, list_tensors
from tests.support.ntm_cases import CONTROLLERS, TOLERANCES, WEIGHT_LAUNCHERS, NTMCase, run_in_float64
from tests.support.parameters import long_if_interpreted
from tests.support.project import run_command


@pytest.mark.parametrize(
    ("controller", "controller_tensor_count"), [("lstm", 2), ("gru", 1), ("feedforward", 0)]
)
def test_state_is_batch_first(controller, controller_tensor_count):
    ntm = NTMCase(controller, num_layers=4, read_heads=2, write_heads=3).make_layer()
    for state in (ntm.initial_state(9), ntm(torch.randn(3, 9, 3))[1]):
        assert type(state) is fused_ntm.NTMState
        assert type(state.controller) is tuple
        expected = [(9, 7, 5), (9, 2, 7), (9, 3, 7), (9, 2, 5), *[(9, 4, 6)] * controller_tensor_count]
        assert [tensor.shape for tensor in list_tensors(state)] == expected


def test_state_defaults_to_initial_state_and_accepts_tuple():
    ntm, input = NTMCase("lstm", "randomized").make_layer(), torch.randn(3, 2, 3)

    def run_from(state):
        results = list_tensors(ntm(input, state))
        return [*results, *torch.autograd.grad(compute_loss(results), list(ntm.parameters()))]

    assert_close(run_from(tuple(ntm.initial_state(2))), run_from(None), TOLERANCES[torch.float32])


def test_detach_keeps_values_without_graph():
    ntm, input = NTMCase().make_layer(), torch.randn(3, 2, 3, requires_grad=True)
    _, state = ntm(input)
    detached = state.detach()
    assert_close(list_tensors(detached), list_tensors(state), 0)
    assert torch.autograd.grad(ntm(torch.randn(1, 2, 3), detached)[0].sum(), input, allow_unused=True) == (
        None,
    )


def test_to_converts_every_tensor():
    state = NTMCase().make_state().to("meta", dtype=torch.float64)
    assert type(state) is fused_ntm.NTMState
    assert [(tensor.device.type, tensor.dtype) for tensor in list_tensors(state)] == [
        ("meta", torch.float64)
    ] * 6


@pytest.mark.parametrize(
    ("indices", "batch_indices"),
    [
        ([2, 0, 2], [2, 0, 2]),
        ((1, 0), [1, 0]),
        (range(2), [0, 1]),
        (slice(1, None), [1, 2]),
        (torch.tensor([2, 1]), [2, 1]),
        (torch.tensor([True, False, True]), [0, 2]),
    ],
    ids=str,
)
def test_select_continues_chosen_sequences(indices, batch_indices):
    ntm, input = NTMCase().make_layer(), torch.randn(4, 3, 3)
    _, state = ntm(input[:2])
    actual, _ = ntm(input[2:, batch_indices], state.select(indices))
    assert_close([actual], [ntm(input)[0][2:, batch_indices]], TOLERANCES[torch.float32])


def test_state_and_trace_load_with_weights_only(tmp_path):
    with torch.no_grad():
        trace = NTMCase().make_layer().trace(torch.randn(3, 2, 3))
    torch.save(trace, tmp_path / "trace.pt")
    loaded = torch.load(tmp_path / "trace.pt", weights_only=True)
    assert (type(loaded), type(loaded.state)) == (fused_ntm.NTMTrace, fused_ntm.NTMState)
    assert_close(list_tensors(loaded), list_tensors(trace), 0)
    script = (
        f"import torch, fused_ntm; print(type(torch.load({str(tmp_path / 'trace.pt')!r}).state).__name__)"
    )
    assert run_command(sys.executable, "-c", script).strip() == "NTMState"


@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (lambda state: state.controller, TypeError, "state must be an NTMState"),
        (lambda state: state.select([0]), ValueError, "state.memory must have shape"),
        (lambda state: state.to(torch.bfloat16), TypeError, "state.memory must have dtype torch.float32"),
        (lambda state: state._replace(reads=state.reads[:, 0]), ValueError, "state.reads must have shape"),
        (lambda state: state._replace(controller=state.controller[:1]), ValueError, "must hold 2 tensors"),
    ],
)
def test_invalid_state_error_names_field(corrupt, error, message):
    with pytest.raises(error, match=message):
        NTMCase().make_layer()(torch.randn(3, 2, 3), corrupt(NTMCase().make_state()))


@pytest.mark.parametrize("controller", CONTROLLERS)
@long_if_interpreted
def test_cell_loop_matches_layer(controller, backend, launches):
    case = NTMCase(controller, "randomized", length=2, batch_size=1 if backend.interpreted else 3)
    ntm, cell = case.make_layer(backend.device), case.make_layer(backend.device, fused_ntm.NTMCell)
    cell.load_state_dict(ntm.state_dict())
    (input, state), _ = case.make_arguments(backend.device)
    outputs = []
    for step_input in input:
        output, state = cell(step_input, state)
        outputs.append(output)
    actual = [torch.stack(outputs), *list_tensors(state)]
    actual += torch.autograd.grad(compute_loss(actual), [input, *cell.parameters()])
    assert_close(actual, run_in_float64(ntm, input), TOLERANCES[torch.float32])
    sequence_launches = [name for name in launches if name not in WEIGHT_LAUNCHERS]
    assert sequence_launches == ["launch_ntm_forward"] * 2 + ["launch_ntm_backward"] * 2


@pytest.mark.parametrize("options", ["", "batch-first"])
def test_cell_accepts_unbatched_input_and_rejects_sequence(options):
    cell, state, input = (
        NTMCase(options=options).make_layer(layer_class=fused_ntm.NTMCell),
        NTMCase().make_state(),
        torch.randn(2, 3),
    )
    output, next_state = cell(input, state)
    expected = [output[1], *list_tensors(next_state.select(1))]
    assert_close(list_tensors(cell(input[1], state.select(1))), expected, TOLERANCES[torch.float32])
    with pytest.raises(ValueError, match=r"input must have shape \[B, input_size\]"):
        cell(input[None])


@pytest.mark.parametrize(("size", "error"), [(None, TypeError), (2.0, TypeError), (-1, ValueError)])
def test_initial_state_rejects_invalid_batch_size(size, error):
    with pytest.raises(error, match="batch_size must be"):
        NTMCase().make_layer().initial_state(size)
