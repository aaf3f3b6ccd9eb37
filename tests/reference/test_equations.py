"""The reference itself, against values computed from the paper's equations and against torch."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import fused_ntm
from fused_ntm import reference
from fused_ntm.reference.ntm import run_controller_step
from tests.support.comparison import run_forward_backward
from tests.support.op_cases import CELL_OPS, make_arguments


def test_content_weights_known_values():
    memory = tensor([[[2.0, 0.0], [0.0, 3.0], [-5.0, 0.0], [3.0, 4.0]]])  # cosines 1, 0, -1 and 3/5
    powers = tensor([[32, 1, 1 / 32, 8]])
    assert_close(reference.content_weights(memory, tensor([[7.0, 0.0]]), math.log(32)), powers / powers.sum())


def test_address_known_values():
    # content [4, 1, 1, 4] / 10; gated [.1, .775, .025, .1]; shifted [.1, .26875, .5875, .04375]
    memory = tensor([[[1.0, 0.0], [0.0, 1.0], [0.0, -2.0], [3.0, 0.0]]])
    shift, previous = tensor([[0.0, 0.25, 0.75]]), tensor([[0.0, 1.0, 0.0, 0.0]])
    weights = reference.address(memory, tensor([[1.0, 0.0]]), math.log(4), 0.25, shift, 2.0, previous)
    squares = tensor([[0.1, 0.26875, 0.5875, 0.04375]]) ** 2
    assert_close(weights, squares / squares.sum())


def test_read_and_write_known_values():
    memory = tensor([[[4.0, 8.0], [2.0, 6.0]]])
    weights = tensor([[[1.0, 0.0], [0.5, 0.5]]])
    assert_close(reference.read(memory, weights), tensor([[[4.0, 8.0], [3.0, 7.0]]]))
    erase, add = tensor([[[0.5, 0.0], [1.0, 0.5]]]), tensor([[[10.0, 20.0], [2.0, 4.0]]])
    # The second head's erase does not reach the first head's add.
    assert_close(reference.write(memory, weights, erase, add), tensor([[[12.0, 28.0], [2.0, 6.5]]]))
    assert_close(reference.write(memory, weights, None, add), tensor([[[15.0, 30.0], [3.0, 8.0]]]))


def address_one_head(memory, key, beta, gate, shift, gamma, previous):
    """Equations 5 to 9 as the paper writes them, on Python floats."""
    row_indices, max_shift = range(len(memory)), len(shift) // 2
    cosines = [sum(a * b for a, b in zip(row, key)) / math.hypot(*row) / math.hypot(*key) for row in memory]
    powers = [math.exp(beta * cosine) for cosine in cosines]
    gated = [gate * powers[row] / sum(powers) + (1 - gate) * previous[row] for row in row_indices]
    shifted = [0.0] * len(memory)
    for row in row_indices:
        for offset, shift_weight in zip(range(-max_shift, max_shift + 1), shift):
            shifted[(row + offset) % len(memory)] += shift_weight * gated[row]
    return [value**gamma / sum(other**gamma for other in shifted) for value in shifted]


@pytest.mark.parametrize(("num_memory_rows", "num_shifts"), [(6, 5), (2, 7), (9, 1)])
def test_address_against_scalar_loops(num_memory_rows, num_shifts):
    arguments = make_arguments(
        "address", "cpu", torch.float64, num_memory_rows=num_memory_rows, num_shifts=num_shifts
    )
    memory, *per_head = (value.tolist() for value in arguments.values())
    expected = [
        [
            address_one_head(memory[batch_index], *[value[batch_index][head] for value in per_head])
            for head in range(2)
        ]
        for batch_index in range(2)
    ]
    assert_close(
        reference.address(**arguments, eps=0), tensor(expected, dtype=torch.float64), rtol=1e-12, atol=0
    )


def test_content_weights_against_torch_cosine_similarity():
    memory, key, beta = make_arguments("content_weights", "cpu", torch.float64).values()
    cosines = torch.cosine_similarity(key.unsqueeze(2), memory.unsqueeze(1), -1)
    expected = (beta.unsqueeze(-1) * cosines).softmax(-1)
    assert_close(reference.content_weights(memory, key, beta, eps=1e-16), expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("biases", [{}, {"bias_ih": None, "bias_hh": None}], ids=["biases", "none"])
@pytest.mark.parametrize("op", CELL_OPS)
def test_cells_against_torch(op, biases):
    arguments = make_arguments(op, "cpu", torch.float64, **biases)
    expected = run_forward_backward(lambda **arguments: getattr(torch, op)(*arguments.values()), **arguments)
    assert_close(run_forward_backward(getattr(reference, op), **arguments), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_controller_step_without_a_cell_op_uses_the_formula(name):
    ntm = fused_ntm.NTM(3, 2, controller=name, hidden_size=4, num_layers=2, memory_size=(5, 2))
    state = tuple(map(torch.randn_like, ntm.controller.initial_state(2)))
    arguments = ntm.shape.cell_type, ntm.controller.get_weights(), torch.randn(2, 5), state
    torch.testing.assert_close(*[run_controller_step(ops, *arguments) for ops in (None, fused_ntm.reference)])
