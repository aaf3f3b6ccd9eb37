"""Drop-in `LSTM` and `GRU` layers.

The work is in functions that take the layer, so that a `forward` which a wrapper has kept still
works after `revert`.
"""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from fused_ntm import backends
from fused_ntm._torch import (
    get_module_attributes,
    get_rnn_weights,
    has_hooks,
    have_rnn_weights_changed,
    overload_for_torchscript,
)
from fused_ntm.backends import Explanation
from fused_ntm.nn.rnn_dispatch import get_autocast_dtype, get_torch_kernel_reason, prepare_for_cudnn
from fused_ntm.nn.rnn_stack import get_layer_shape, pack_input, run_fused_rnn
from fused_ntm.nn.torchscript import ScriptedRNNMixin
from fused_ntm.ops.rnn import get_parameter_shapes
from fused_ntm_kernels.interface import CELLS

_get_sizes = attrgetter("input_size", "hidden_size", "proj_size", "num_layers", "bidirectional", "bias")


class LSTM(nn.LSTM, ScriptedRNNMixin):
    """`torch.nn.LSTM` on persistent kernels, with the same arguments, weights and errors.

    ``reset`` is a bool [T, B] ([B, T] with ``batch_first``, [T] unbatched). Where it is true, that
    sequence starts the step from zeros. It needs one direction and input that is not packed.
    """

    _weights_have_changed = have_rnn_weights_changed  # saves more than choosing torch's kernel costs

    @overload
    @overload_for_torchscript
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...

    @overload
    @overload_for_torchscript
    def forward(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None, reset: Tensor | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]: ...

    def forward(self, input: Any, hx: Any = None, reset: Tensor | None = None) -> Any:
        if not torch.jit.is_scripting():
            return _forward(nn.LSTM, self, input, hx, reset)
        state: list[Tensor] = [] if hx is None else [hx[0], hx[1]]
        if isinstance(input, PackedSequence):
            packed, state = self._run_scripted_packed(input, state, reset)
            return packed, (state[0], state[1])
        output, state = self._run_scripted_padded(input, state, reset)
        return output, (state[0], state[1])

    def explain(self, input: Any, hx: Any = None, reset: Tensor | None = None) -> Explanation:
        """See `fused_ntm.explain`."""
        return explain_rnn(self, input, hx, reset)


class GRU(nn.GRU, ScriptedRNNMixin):
    """`torch.nn.GRU` on persistent kernels. ``reset`` is as for `LSTM`."""

    _weights_have_changed = have_rnn_weights_changed

    @overload
    @overload_for_torchscript
    def forward(
        self, input: Tensor, hx: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    @overload_for_torchscript
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Any, hx: Any = None, reset: Tensor | None = None) -> Any:
        if not torch.jit.is_scripting():
            return _forward(nn.GRU, self, input, hx, reset)
        state: list[Tensor] = [] if hx is None else [hx]
        if isinstance(input, PackedSequence):
            packed, state = self._run_scripted_packed(input, state, reset)
            return packed, state[0]
        output, state = self._run_scripted_padded(input, state, reset)
        return output, state[0]

    def explain(self, input: Any, hx: Any = None, reset: Tensor | None = None) -> Explanation:
        """See `fused_ntm.explain`."""
        return explain_rnn(self, input, hx, reset)


def _forward(torch_class: Any, layer: nn.RNNBase, input: Any, hx: Any, reset: Tensor | None) -> Any:
    if isinstance(input, Proxy):
        return record_leaf_call(layer, input, hx, **({} if reset is None else {"reset": reset}))
    if reset is None and get_torch_kernel_reason(layer, input, hx):
        if torch_class is nn.LSTM and (type(input) is not Tensor or not _has_expected_weight_shapes(layer)):
            _check_unchecked_arguments(layer, input, hx)
        return torch_class.forward(prepare_for_cudnn(layer, input, hx), input, hx)
    return call_with_torch_errors(torch_class, _run_fused, layer, input, hx, reset)


def record_leaf_call(layer: nn.Module, input: Proxy, hx: Any, **keywords: Any) -> Proxy:
    """One `torch.fx` node, as torch's own layers get. The tracer has already traced any hooks."""
    tracer: Any = input.tracer
    path, arguments = tracer.path_of_module(layer), (input,) if hx is None else (input, hx)
    if has_hooks(layer):
        module = tracer.create_proxy("get_attr", path, (), {})
        return tracer.create_proxy("call_method", "forward", (module, *arguments), keywords)
    return tracer.create_proxy("call_module", path, arguments, keywords)


def _run_fused(layer: nn.RNNBase, input: Any, hx: Any, reset: Tensor | None) -> Any:
    return run_fused_rnn(layer, get_rnn_weights(layer), input, hx, reset)


def call_with_torch_errors(
    torch_class: Any, run_fused: Callable[..., Any], layer: Any, input: Any, hx: Any, *arguments: Any
) -> Any:
    """Call ``run_fused``. If it refuses the arguments and torch's layer does too, raise torch's exception."""
    try:
        return run_fused(layer, input, hx, *arguments)
    except (TypeError, ValueError):
        _check_unchecked_arguments(layer, input, hx)
        torch_class.forward(layer, input, hx)
        raise


@cache
def _get_weight_shapes(
    shape: tuple[int, ...], input_size: int, num_layers: int
) -> dict[str, tuple[int, ...]]:
    """By attribute name. ``shape`` is an `RNNShape`, and ``num_layers`` is 0 for a cell."""
    _, hidden_size, proj_size, num_directions, _ = shape
    stacked = {
        f"{name}_l{index}{suffix}": size
        for index in range(num_layers)
        for suffix in ("", "_reverse")[:num_directions]
        for name, size in get_parameter_shapes(
            shape, num_directions * (proj_size or hidden_size) if index else input_size
        ).items()
    }
    return stacked or get_parameter_shapes(shape, input_size)


@cache
def _get_lstm_weight_shapes(sizes: tuple[int, ...]) -> tuple[list[str], list[tuple[int, ...]]]:
    input_size, hidden_size, proj_size, num_layers, bidirectional, bias = sizes
    shape = CELLS["lstm"].cell_type, hidden_size, proj_size, 1 + bidirectional, bias
    shapes = _get_weight_shapes(shape, input_size, num_layers)
    return list(shapes), list(shapes.values())


def _has_expected_weight_shapes(layer: nn.RNNBase) -> bool:
    """The fast path of `_check_unchecked_arguments`, which would add a tenth to a small call of torch's."""
    names, shapes = _get_lstm_weight_shapes(_get_sizes(layer))
    return (
        type(layer) is LSTM
        and [getattr(x, "shape", None) for x in get_module_attributes(layer, names)] == shapes
    )


def _check_unchecked_arguments(layer: Any, input: Any, hx: Any) -> None:
    """torch passes an LSTM's weights and packed input to oneDNN unchecked, which then reads out of bounds."""
    shapes = _get_weight_shapes(get_layer_shape(layer), layer.input_size, getattr(layer, "num_layers", 0))
    class_attributes = vars(
        type(layer)
    )  # a parametrization may draw random numbers, so it must not run again
    names = [name for name in shapes if name not in class_attributes]
    for name, weight in zip(names, get_module_attributes(layer, names)):
        if not isinstance(weight, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(weight).__name__}")
        if weight.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {list(shapes[name])}, got {list(weight.shape)}")
    if isinstance(input, PackedSequence) and isinstance(layer, nn.LSTM):
        layer.check_input(input.data, input.batch_sizes)
        if hx is not None:
            layer.check_forward_args(input.data, hx, input.batch_sizes)


def explain_rnn(layer: nn.RNNBase, input: Any, hx: Any = None, reset: Tensor | None = None) -> Explanation:
    """`fused_ntm.explain` for one of our layers, or for one of torch's under `patch_torch`."""
    reason = get_torch_kernel_reason(layer, input, hx) if reset is None else None
    if reason is not None:
        return Explanation("torch", f"torch.nn.{layer.mode}'s own kernel", reason)
    packed = pack_input(layer, input, reset)
    data = packed.data
    backend, reason = backends.select_backend(data), backends.get_selection_reason(data)
    if backend == "reference":
        return Explanation(backend, "step by step in plain PyTorch", reason)
    if backend == "triton":
        from fused_ntm.nn.rnn_gpu_dispatch import explain_fused  # loads Triton

        return explain_fused(
            layer, get_autocast_dtype(data) or data.dtype, data.device, packed.batch_size, reason
        )
    return Explanation(backend, "the whole sequence in one fused launch per layer", reason)
