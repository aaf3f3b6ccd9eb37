"""The NTM, LSTM and GRU layers as functions of their parameters, and their samples for `check_op`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import fused_ntm
from fused_ntm._torch import map_tensors
from fused_ntm.reference.dtypes import get_compute_dtype
from fused_ntm.testing.op_check.samples import Sample, sample_normal

_INPUT_SIZE = 3


def _make_meta_layer(class_name: str, options: dict[str, Any]) -> Any:
    if class_name == "NTM":
        return fused_ntm.NTM(_INPUT_SIZE, None, memory_init="learned", device="meta", **options)
    return getattr(fused_ntm, class_name)(_INPUT_SIZE, device="meta", **options)


def run_layer(
    input: Tensor,
    state: Any,
    parameters: dict[str, Tensor],
    *,
    class_name: str,
    options: dict[str, Any],
    lengths: list[int] | None = None,
    trace: bool = False,
    **kwargs: Tensor,
) -> Any:
    """The outputs and final state of ``fused_ntm.<class_name>(**options)``, on the requested backend."""
    layer = _make_meta_layer(class_name, options)
    if class_name == "NTM":
        state = map_tensors(lambda tensor: tensor.to(get_compute_dtype(tensor.dtype)), state)
        layer.forward = layer.trace if trace else layer.forward
    sequences: Any = input
    if lengths is not None:
        sequences = pack_padded_sequence(input, torch.tensor(lengths), enforce_sorted=False)
    output, *other_results = torch.func.functional_call(layer, parameters, (sequences, state), kwargs)
    return output if lengths is None else output.data, *other_results


def run_reference(input: Tensor, state: Any, parameters: dict[str, Tensor], **kwargs: Any) -> Any:
    with fused_ntm.use_backend("reference"):
        return run_layer(input, state, parameters, **kwargs)


def _make_sample(
    name: str,
    class_name: str,
    options: dict[str, Any],
    length: int,
    batch_size: int,
    state: Any = None,
    **kwargs: Any,
) -> Sample:
    parameters = {}
    for key, parameter in _make_meta_layer(class_name, options).named_parameters():
        # Larger than the default initialization, so that every gate and head affects the result.
        std = 1.5 * parameter.shape[-1] ** -0.5 if "weight_" in key or key == "heads.weight" else 0.7
        parameters[key] = std * sample_normal(*parameter.shape)
    args = sample_normal(length, batch_size, _INPUT_SIZE), state, parameters
    return Sample(name, args, {"class_name": class_name, "options": options, **kwargs}, name == "irregular")


def _make_reset_mask(length: int, batch_size: int, *indices: tuple[int, int]) -> Tensor:
    reset = torch.zeros(length, batch_size, dtype=torch.bool, device="cpu")
    for index in indices:
        reset[index] = True
    return reset


def make_ntm_samples() -> Iterator[Sample]:
    small = {"hidden_size": 6, "memory_size": (7, 5)}
    # Ten steps reach the second memory checkpoint, and a reset lies between the two checkpoints.
    reset = _make_reset_mask(10, 2, (3, 1), (1, 0))
    yield _make_sample("irregular", "NTM", small, 10, 2, lengths=[2, 10], reset=reset)
    weights = [sample_normal(2, num_heads, 7).softmax(-1) for num_heads in (2, 3)]
    state = sample_normal(2, 7, 5), *weights, sample_normal(2, 2, 5), (sample_normal(2, 2, 6).tanh(),)
    stacked = {"controller": "gru", "num_layers": 2, "read_heads": 2, "write_heads": 3, "shift_range": 2}
    yield _make_sample("stacked GRU, five heads, traced", "NTM", small | stacked, 3, 2, state, trace=True)
    yield _make_sample("feedforward", "NTM", small | {"controller": "feedforward", "num_layers": 2}, 3, 2)
    yield _make_sample("paper", "NTM", {}, 9, 1)
    minimal = {"hidden_size": 1, "memory_size": (1, 1), "shift_range": 0}
    yield _make_sample("all sizes 1", "NTM", minimal, 1, 1)
    yield _make_sample("large memory", "NTM", {"hidden_size": 6, "memory_size": (300, 70)}, 3, 1)


def _make_rnn_samples(class_name: str) -> Iterator[Sample]:
    def sample_state(*shape: int) -> Any:
        hidden = sample_normal(*shape).tanh()
        return (hidden, sample_normal(*shape)) if class_name == "LSTM" else hidden

    bidirectional = {"hidden_size": 7, "bidirectional": True}
    yield _make_sample("irregular", class_name, bidirectional, 4, 3, sample_state(2, 3, 7), lengths=[2, 4, 1])
    reset = _make_reset_mask(4, 2, (0, 0), (2, 1))
    yield _make_sample("resets", class_name, {"hidden_size": 7}, 4, 2, sample_state(1, 2, 7), reset=reset)
    yield _make_sample("stacked, no bias", class_name, bidirectional | {"num_layers": 2, "bias": False}, 2, 2)
    yield _make_sample("all sizes 1", class_name, {"hidden_size": 1}, 1, 1)
    yield _make_sample("medium", class_name, {"hidden_size": 130}, 3, 9, lengths=[3, 1, 2] * 3)
    yield _make_sample("wide", class_name, {"hidden_size": 300}, 2, 2, sample_state(1, 2, 300))
    if class_name == "LSTM":
        yield _make_sample("projection", class_name, bidirectional | {"proj_size": 5}, 3, 2, lengths=[3, 2])


def make_lstm_samples() -> Iterator[Sample]:
    return _make_rnn_samples("LSTM")


def make_gru_samples() -> Iterator[Sample]:
    return _make_rnn_samples("GRU")


LAYER_SAMPLES = {"NTM": make_ntm_samples, "LSTM": make_lstm_samples, "GRU": make_gru_samples}
