"""A call with one corrupted argument gives the reference's result or a clear error, and never crashes."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_flatten, tree_map_only

import fused_ntm
from tests.support.comparison import assert_close
from tests.support.module_cases import TOLERANCE, compute_sine_loss, list_float_tensors

NAMES = ["NTM", "NTMCell", "LSTM", "GRU", "LSTMCell", "GRUCell"]
INPUT_SIZE = 3


def resize_axis(tensor, axis, size):
    shape = list(tensor.shape)
    shape[axis] = max(size(shape[axis]), 0)
    return tensor.new_ones(shape)


CORRUPTIONS = {
    "one more axis": lambda tensor: tensor.unsqueeze(0),
    "one more last axis": lambda tensor: tensor.unsqueeze(-1),
    "one axis fewer": lambda tensor: tensor[0],
    "no axes": lambda tensor: tensor.flatten()[0],
    "transposed": lambda tensor: tensor.transpose(0, -1),
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "strided": lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
    "meta": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
    "None": lambda tensor: None,
    "a list": lambda tensor: tensor.tolist(),
    **{
        str(dtype): partial(Tensor.to, dtype=dtype)
        for dtype in (torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64)
    },
    **{
        f"axis {axis} {name}": partial(resize_axis, axis=axis, size=size)
        for axis in (0, 1, -1)
        for name, size in {
            "empty": lambda n: 0,
            "shorter": lambda n: n - 1,
            "longer": lambda n: n + 5,
        }.items()
    },
}


class FaultGenerator(random.Random):
    """A random generator that logs its corruptions, for the message of a failure."""

    def __init__(self, seed):
        super().__init__(seed)
        self.log = [seed]

    def sample_size(self):
        return self.randint(1, 3)

    def sample_option(self, *choices):
        return self.choice(choices or (False, True))

    def corrupt_tensor(self, tensor, *excluded):
        names = [name for name in CORRUPTIONS if name not in excluded]
        name = self.choice([name for name in names if tensor.dim() > 1 or "axis 1" not in name])
        self.log.append(f"{list(tensor.shape)}: {name}")
        return CORRUPTIONS[name](tensor)


def sample_layer(rng, name):
    if name.startswith("NTM"):
        return getattr(fused_ntm, name)(
            INPUT_SIZE,
            rng.sample_option(2, None),
            controller=rng.sample_option("lstm", "gru", "feedforward"),
            hidden_size=rng.sample_size() + 2,
            num_layers=rng.sample_option(1, 2),
            memory_size=(rng.sample_size() + 2, rng.sample_size()),
            read_heads=rng.sample_option(1, 2),
            write_heads=rng.sample_option(1, 2),
            batch_first=rng.sample_option(),
        )
    options = {"bias": rng.sample_option()}
    if not name.endswith("Cell"):
        options |= {key: rng.sample_option() for key in ("batch_first", "bidirectional")}
        options["num_layers"] = rng.sample_option(1, 2)
    if name == "LSTM":
        options["proj_size"] = rng.sample_option(0, 2)
    return getattr(fused_ntm, name)(INPUT_SIZE, rng.sample_size() + 2, **options)


@torch.no_grad()
def compute_state(layer, input):
    with fused_ntm.use_backend("reference"):
        result = layer(input)
    return result if isinstance(layer, nn.RNNCellBase) else result[1]


def sample_input(layer, batch_size, length):
    if type(layer).__name__.endswith("Cell"):
        return torch.randn(batch_size, INPUT_SIZE)
    return torch.randn(
        (batch_size, length, INPUT_SIZE) if layer.batch_first else (length, batch_size, INPUT_SIZE)
    )


def list_faults(name):
    faults = ["nothing", "input", "state", "foreign state", "short state", "weight"]
    return faults + ([] if name.endswith("Cell") else ["reset", "packing"] + ["lengths"] * (name == "NTM"))


def sample_call(rng, name, fault, device):
    """A layer, its arguments and its keywords."""
    layer, batch_size, length = sample_layer(rng, name), rng.sample_size(), rng.sample_size()
    input, keywords = sample_input(layer, batch_size, length), {}
    state_source = (
        sample_layer(rng, rng.sample_option(name, rng.choice(NAMES))) if fault == "foreign state" else layer
    )
    state = compute_state(state_source, sample_input(state_source, batch_size, length))
    layer, (input, state) = layer.to(device), tree_map_only(Tensor, lambda x: x.to(device), (input, state))

    if fault == "input":
        input, state = rng.corrupt_tensor(input), rng.sample_option(state, None)
    elif fault == "state":
        leaves, structure = tree_flatten(state)
        index = rng.randrange(len(leaves))
        leaves[index] = rng.corrupt_tensor(leaves[index])
        state = structure.unflatten(leaves)
    elif fault == "short state":
        state = state[:-1]
    elif fault == "weight":
        if rng.sample_option():  # fills the dispatch cache with a valid call
            try_call(layer, (input, state), {})
        key = rng.choice(list(layer.state_dict()))
        owner, _, attribute = key.rpartition(".")
        # An NTM's `output` is torch's Linear, which does not notice a weight on the meta device.
        value = rng.corrupt_tensor(layer.state_dict()[key].clone(), *["meta"] * (owner == "output"))
        rng.log.append(key)
        value = nn.Parameter(value, value.is_floating_point()) if isinstance(value, Tensor) else None
        setattr(layer.get_submodule(owner), attribute, value)
        state = rng.sample_option(state, None)
    elif fault == "reset":
        keywords["reset"] = rng.corrupt_tensor(input[..., 0] > 0)
    elif fault == "lengths":
        lengths = rng.choices(
            [*range(-1, length + 2), 2**70], k=batch_size + rng.sample_option(-1, 0, 0, 0, 1)
        )
        keywords["lengths"] = (
            lengths if rng.sample_option() else rng.corrupt_tensor(torch.full([batch_size], length))
        )
    elif fault == "packing":
        lengths = rng.choices(range(1, length + 1), k=batch_size)
        fields = list(pack_padded_sequence(input, lengths, layer.batch_first, enforce_sorted=False))
        index = rng.randrange(4)
        if index and rng.sample_option():
            fields[index] = torch.tensor(rng.choices(range(-1, 5), k=len(fields[index])), dtype=torch.int64)
            rng.log.append(str(fields[index]))
        else:
            fields[index] = rng.corrupt_tensor(fields[index], "None", "a list")
        rng.log.append(PackedSequence._fields[index])
        input, state = tuple.__new__(PackedSequence, fields), rng.sample_option(state, None)
    return layer, (input, state), keywords


def try_call(layer, arguments, keywords):
    """The outputs and the parameters' gradients, or the error."""
    try:
        outputs = layer(*arguments, **keywords)
    except Exception as error:
        return error
    parameters = [value for value in layer.parameters() if value.requires_grad and not value.is_meta]
    return list_float_tensors(outputs), torch.autograd.grad(
        compute_sine_loss(outputs), parameters, materialize_grads=True
    )


def get_torch_error_type(layer, arguments):
    torch_layer = copy.copy(layer)
    torch_layer.__class__ = getattr(nn, type(layer).__name__)
    return type(try_call(torch_layer, arguments, {}))


def check_corrupted_call(rng, name, fault, device, launches):
    torch.manual_seed(0)
    layer, arguments, keywords = sample_call(rng, name, fault, device)
    launches.pop_passes()
    actual = try_call(layer, arguments, keywords)
    if not isinstance(actual, Exception):
        with fused_ntm.use_backend("reference"):
            expected = try_call(layer, arguments, keywords)
        if isinstance(expected, Exception):
            raise expected
        assert_close(actual, expected, **TOLERANCE)
    elif fault == "nothing" or not is_clear_error(actual, layer, arguments, fault, rng.log[-1]):
        raise actual
    elif fault != "weight" and rng.log[-1] != "unsorted_indices":  # these may be used after a launch
        assert launches.pop_passes() == set()


@pytest.mark.parametrize(("name", "fault"), [(name, fault) for name in NAMES for fault in list_faults(name)])
@pytest.mark.parametrize("example_factor", [1, pytest.param(4, marks=pytest.mark.long)])
def test_corrupted_argument_matches_reference_or_raises(name, fault, backend, launches, example_factor):
    # Each new shape costs a Triton compilation or a slow interpreted launch, and the checks are shared.
    example_count = 1 if backend.name == "triton" else 8 if fault in ("nothing", "short state") else 40
    for example in range(example_count * example_factor):
        rng = FaultGenerator(f"{name}, {fault}, {backend.name}, {example_factor}, {example}")
        try:
            check_corrupted_call(rng, name, fault, backend.device, launches)
        except Exception as error:
            error.add_note(" | ".join(rng.log))
            raise


@pytest.mark.parametrize("name", NAMES[2:])
@pytest.mark.parametrize("length", [2, 9])
def test_invalid_weight_shape_raises_before_torch_kernel(name, length):
    """On the auto backend. oneDNN's LSTM would access such a weight out of bounds."""
    layer = getattr(fused_ntm, name)(INPUT_SIZE, 4)
    input = sample_input(layer, 2, length)
    for weight in layer.parameters():
        layer(input)
        original = weight.data
        for corruption in ("axis 0 shorter", "axis -1 longer", "axis -1 empty"):
            weight.data = CORRUPTIONS[corruption](original)
            with pytest.raises((ValueError, RuntimeError)):
                layer(input)
        weight.data = original


@pytest.mark.parametrize("key", [key for key in fused_ntm.NTM(1, None).state_dict() if key != "heads.bias"])
@pytest.mark.parametrize("backend_name", ["auto", "reference"])
def test_ntm_error_names_missing_weight(key, backend_name):
    ntm = fused_ntm.NTM(INPUT_SIZE, 2, hidden_size=4, memory_size=(4, 3))
    owner, _, attribute = key.rpartition(".")
    setattr(ntm.get_submodule(owner), attribute, None)
    with fused_ntm.use_backend(backend_name), pytest.raises(TypeError, match=attribute):
        ntm(torch.zeros(2, 1, INPUT_SIZE))


def is_clear_error(error, layer, arguments, fault, last_entry):
    # torch's Linear and index_select validate these.
    if last_entry.startswith("output.") or last_entry.endswith("indices"):
        return isinstance(error, (ValueError, TypeError, RuntimeError)) or "index" in str(error).lower()
    if not isinstance(layer, (fused_ntm.NTM, fused_ntm.NTMCell)):  # the drop-in layers raise what torch's do
        is_standard = isinstance(error, (ValueError, TypeError, RuntimeError))
        return is_standard or (fault != "weight" and type(error) is get_torch_error_type(layer, arguments))
    names = {
        "input": ["input", "state"],
        "packing": ["input", "state", "batch_sizes"],
        "weight": [last_entry.rpartition("initial_")[2], "the module's"],
    }.get(fault, [fault.split()[-1]])
    return isinstance(error, (ValueError, TypeError)) and any(name in str(error) for name in names)
