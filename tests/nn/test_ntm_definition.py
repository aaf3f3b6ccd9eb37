"""The NTM computes the documented equations.

The reference backend shares the layer's loop and its sequence handling. The naive NTM here shares
neither: it runs one sequence at a time from the documented `state_dict`.
"""

import pytest
import torch
from torch import float64
from torch.nn.functional import linear, softplus

import fused_ntm
from fused_ntm import reference
from tests.support.comparison import assert_close, compute_loss, list_tensors
from tests.support.ntm_cases import TOLERANCES, NTMCase


def run_naive_ntm(case, tensors, input, state, reset):
    """One sequence's `NTMTrace`."""
    num_heads, write_heads, shift_count = (
        case.read_heads + case.write_heads,
        case.write_heads,
        2 * case.shift_range + 1,
    )
    initial_weights = tensors["initial_weights"].softmax(-1).split([case.read_heads, write_heads])
    names = {"lstm": ["hidden", "cell"], "gru": ["hidden"], "feedforward": []}[case.controller]
    initial_controller = [tensors[f"controller.initial_{name}"] for name in names]
    initial_state = tensors["initial_memory"], *initial_weights, tensors["initial_reads"], initial_controller
    steps = []
    for features, is_reset in zip(input, reset):
        memory, read_weights, write_weights, reads, previous_controller = (
            initial_state if is_reset or state is None else state
        )
        hidden, next_controller = torch.cat([features, reads.flatten()])[None], []
        for layer in range(case.num_layers):
            weights = [
                tensors.get(f"controller.{name}_l{layer}")
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            ]
            layer_state = [tensor[layer][None] for tensor in previous_controller]
            if case.controller == "lstm":
                layer_state = torch.lstm_cell(hidden, layer_state, *weights)
            elif case.controller == "gru":
                layer_state = [torch.gru_cell(hidden, layer_state[0], *weights)]
            hidden = layer_state[0] if layer_state else linear(hidden, weights[0], weights[2]).tanh()
            next_controller.append(layer_state)
        sizes = (
            num_heads * case.memory_width,
            num_heads,
            num_heads,
            num_heads * shift_count,
            num_heads,
            *[write_heads * case.memory_width] * 2,
        )
        columns = linear(hidden, tensors["heads.weight"], tensors["heads.bias"])
        key, beta, gate, shift, gamma, erase, add = columns.split(sizes, 1)
        weights = reference.address(
            memory[None],
            key.tanh().view(1, num_heads, -1),
            softplus(beta),
            gate.sigmoid(),
            shift.view(1, num_heads, shift_count).softmax(-1),
            1 + softplus(gamma),
            torch.cat([read_weights, write_weights])[None],
        )
        read_weights, write_weights = weights[0].split([case.read_heads, write_heads])
        reads, erase, add = (
            read_weights @ memory,
            erase.sigmoid().view(write_heads, -1),
            add.tanh().view(write_heads, -1),
        )
        memory = memory * (1 - write_weights[:, :, None] * erase[:, None]).prod(0) + write_weights.t() @ add
        output = torch.cat([hidden[0], reads.flatten()])
        if not case.has_option("no-output"):
            output = linear(output, tensors["output.weight"], tensors["output.bias"])
        state = (
            memory,
            read_weights,
            write_weights,
            reads,
            [torch.cat(layer_states) for layer_states in zip(*next_controller)],
        )
        steps.append((output, read_weights, write_weights, reads, erase, add))
    output, *history = map(torch.stack, zip(*steps))
    return fused_ntm.NTMTrace(output, state, *history)


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(
    "case",
    [
        NTMCase("lstm", "", num_layers=2, read_heads=2, write_heads=3, shift_range=2),
        NTMCase("lstm", "lengths reset state batch-first", length=11, batch_size=5),
        NTMCase(
            "gru", "lengths no-output", num_layers=3, read_heads=3, write_heads=2, length=6, batch_size=4
        ),
        NTMCase("gru", "reset state", memory_init="random", length=6, batch_size=3),
        NTMCase("feedforward", "lengths state", num_layers=2, shift_range=0, length=6, batch_size=4),
        NTMCase("feedforward", "reset batch-first", memory_init="constant", length=6, batch_size=3),
    ],
    ids=str,
)
def test_batch_matches_naive_ntm_per_sequence(case, name):
    case = case._replace(dtype=float64, options=f"{case.options} randomized")
    ntm, ((input, state), keywords) = case.make_layer(), case.make_arguments()
    with fused_ntm.use_backend(name):
        trace = ntm.trace(input, state, **keywords)

    axis, actual, expected = int(not case.has_option("batch-first")), [], []
    for index, length in enumerate(keywords.get("lengths", [case.length] * case.batch_size)):
        reset = keywords["reset"].select(axis, index) if case.has_option("reset") else [False] * length
        steps, tensors = input.select(axis, index)[:length], ntm.state_dict(keep_vars=True)
        expected += list_tensors(run_naive_ntm(case, tensors, steps, state and state.select(index), reset))
        output, *history = [values.select(axis, index) for values in (trace.output, *trace[2:])]
        assert not any(values[length:].any() for values in (output, *history))
        actual += list_tensors(
            [output[:length], trace.state.select(index), [values[:length] for values in history]]
        )

    leaves = [input, *list_tensors(state), *ntm.parameters()]
    for results in (actual, expected):
        results += torch.autograd.grad(compute_loss(results), leaves, materialize_grads=True)
    assert_close(actual, expected, TOLERANCES[float64])


def test_state_dict_keys_and_shapes():
    options = {"hidden_size": 6, "memory_size": (7, 5), "read_heads": 2, "write_heads": 3, "num_layers": 2}
    shared = {
        "initial_weights": (5, 7),
        "initial_reads": (2, 5),
        "initial_memory": (7, 5),
        "heads.weight": (5 * (5 + 3 + 3) + 2 * 3 * 5, 6),
        "heads.bias": (85,),
        "output.weight": (4, 6 + 2 * 5),
        "output.bias": (4,),
    }
    for controller, gate_width, states in (
        ("lstm", 24, "hidden cell"),
        ("gru", 18, "hidden"),
        ("feedforward", 6, ""),
    ):
        controller_shapes = {"weight_ih_l0": (gate_width, 3 + 2 * 5), "weight_ih_l1": (gate_width, 6)}
        controller_shapes |= {"bias_ih_l0": (gate_width,), "bias_ih_l1": (gate_width,)}
        controller_shapes |= {f"initial_{name}": (2, 6) for name in states.split()}
        for layer in (0, 1) if states else ():
            controller_shapes |= {f"weight_hh_l{layer}": (gate_width, 6), f"bias_hh_l{layer}": (gate_width,)}
        for layer_class in (fused_ntm.NTM, fused_ntm.NTMCell):
            actual = layer_class(3, 4, controller=controller, **options).state_dict()
            expected = shared | {f"controller.{name}": shape for name, shape in controller_shapes.items()}
            assert {name: tensor.shape for name, tensor in actual.items()} == expected


@pytest.mark.parametrize("memory_init", ["constant", "random", "learned"])
def test_initial_state(memory_init):
    ntm = fused_ntm.NTM(3, 4, memory_init=memory_init)
    state, other = ntm.initial_state(2), fused_ntm.NTM(3, 4, memory_init=memory_init)
    assert state.memory.requires_grad == (memory_init == "learned")
    assert all(tensor.requires_grad for tensor in list_tensors(state)[1:])
    assert_close(list_tensors(state.select(0)), list_tensors(ntm.initial_state(3).select(2)), 0)
    assert torch.equal(ntm.initial_memory, other.initial_memory) == (memory_init == "constant")
    assert len(state.memory[0].unique(dim=0)) == 128
    if memory_init == "constant":
        assert (state.memory - 1e-6).abs().max() <= 1.01e-7
    for weights in (state.read_weights, state.write_weights):
        torch.testing.assert_close(weights.sum(-1), torch.ones(2, 1))
        assert (weights[..., 0] > 0.99).all()


@pytest.mark.parametrize("memory_init", ["constant", "random", "learned"])
def test_reset_parameters_after_meta_construction(memory_init):
    ntm = fused_ntm.NTM(3, 4, memory_init=memory_init, device="meta").to_empty(device="cpu")
    for tensor in ntm.state_dict().values():
        tensor.fill_(torch.nan)
    torch.manual_seed(1)
    ntm.reset_parameters()
    torch.manual_seed(1)
    expected = fused_ntm.NTM(3, 4, memory_init=memory_init)
    torch.testing.assert_close(ntm.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("input_size", 0, ValueError),
        ("output_size", 0, ValueError),
        ("controller", "rnn", ValueError),
        ("controller", torch.nn.LSTMCell, ValueError),
        ("hidden_size", 6.0, TypeError),
        ("num_layers", True, TypeError),
        ("memory_size", 128, TypeError),
        ("memory_size", (128, 0), ValueError),
        ("read_heads", 0, ValueError),
        ("write_heads", 0, ValueError),
        ("shift_range", -1, ValueError),
        ("memory_init", "zeros", ValueError),
    ],
)
def test_invalid_option_error_names_option(name, value, error):
    with pytest.raises(error, match=name):
        fused_ntm.NTM(**{"input_size": 3, "output_size": 4, name: value})
