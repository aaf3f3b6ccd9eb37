"""The dispatch of an LSTM or GRU call between the fused kernels and torch's own (oneDNN, cuDNN)."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fused_ntm import backends
from fused_ntm._torch import is_any_autocast_enabled, is_transform_active, supports_onednn_lstm
from fused_ntm.reference.dtypes import FLOAT_DTYPES, is_autocast_enabled

CUDNN_LENGTH_LIMIT = 65_536  # cuDNN takes only shorter sequences
_MAX_CACHED_HIDDEN_SIZE = 256  # a layer's recurrent weights fit in 1 MB up to this size
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_is_compiling = torch.compiler.is_compiling


class RNNOptions(NamedTuple):
    """The attributes of a `torch.nn.RNNBase` that define a call, for a caller that has no module."""

    mode: str
    hidden_size: int
    proj_size: int
    bias: bool
    num_layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool


def is_fused_faster_on_cpu(
    uses_onednn: bool, is_half: bool, hidden_size: int, length: int, batch_size: int
) -> bool:
    """Measured thresholds. ``uses_onednn`` says that torch would run this call as one oneDNN kernel."""
    if is_half:  # the fused kernel upcasts the weights, while torch's has half-precision instructions
        return not uses_onednn and length >= 8 and hidden_size <= _MAX_CACHED_HIDDEN_SIZE
    # torch partitions large weights over its threads' caches; the fused kernel partitions only the batch.
    if hidden_size > _MAX_CACHED_HIDDEN_SIZE and torch.get_num_threads() > (
        1 if uses_onednn else max(2, batch_size)
    ):
        return False
    if uses_onednn:
        return batch_size <= 8 or length <= 4 or (length * batch_size <= 512 and hidden_size <= 128)
    return length >= 2 or hidden_size <= 512


@cache
def _load_gpu_dispatch() -> Any:
    return import_module("fused_ntm.nn.rnn_gpu_dispatch")  # loads Triton


def can_use_torch_kernel() -> bool:
    """Whether this is an eager call with no backend forced."""
    return backends.requested_backend == "auto" and not _is_compiling() and not is_transform_active()


def get_torch_kernel_reason(
    layer: nn.RNNBase | RNNOptions, input: Any, hx: Any, weights: Sequence[Tensor] | None = None
) -> str | None:
    """Why torch's own LSTM or GRU runs this call, which has no ``reset``; None if it does not.

    ``weights`` are needed only with `RNNOptions`.
    """
    if not can_use_torch_kernel():
        return "ONNX has its own node for this layer" if is_exporting_to_onnx() else None
    is_packed = isinstance(input, PackedSequence)
    data = input.data if is_packed else input
    if not isinstance(data, Tensor) or data.dtype not in FLOAT_DTYPES or data.is_nested or data.dim() < 2:
        return "the fused kernels do not take this input"
    if is_packed:
        length = input.batch_sizes.shape[0]
        batch_size = data.shape[0] // (length or 1)
    else:
        shape = data.shape
        length, batch_size = (
            (shape[0], 1) if len(shape) == 2 else shape[1::-1] if layer.batch_first else shape[:2]
        )
    if data.is_cpu:
        is_uniform = not is_packed or (length > 0 and int(input.batch_sizes[0]) == batch_size)
        reason = _get_cpu_reason(layer, data, length, batch_size, is_uniform)
    elif not data.is_cuda or length >= CUDNN_LENGTH_LIMIT:
        reason = backends.get_unavailable_reason(data.device)
    else:
        batch_size = int(input.batch_sizes[0]) if is_packed and length else batch_size
        mode = "packed " * is_packed + (
            "training" if may_need_backward(layer, data, hx, weights) else "inference"
        )
        dtype = get_autocast_dtype(data) or data.dtype
        reason = backends.get_unavailable_reason(data.device) or _load_gpu_dispatch().get_cudnn_reason(
            layer, dtype, data.device, batch_size, length, mode
        )
    if reason is None and torch.jit.is_tracing():
        return "a TorchScript trace must run without this library"
    return reason


def _get_cpu_reason(
    layer: nn.RNNBase | RNNOptions, data: Tensor, length: int, batch_size: int, is_uniform: bool
) -> str | None:
    """``is_uniform`` says that all sequences have one length."""
    dtype = get_autocast_matmul_dtype(data) or data.dtype
    is_half = dtype.itemsize == 2
    uses_onednn = layer.mode == "LSTM" and is_uniform and not layer.proj_size and dtype is not torch.float64
    uses_onednn = uses_onednn and _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)
    if uses_onednn and is_half and not supports_onednn_lstm(dtype):
        if dtype is not data.dtype:  # torch chooses oneDNN before autocast casts, and oneDNN then raises
            return None
        uses_onednn = False
    if not is_fused_faster_on_cpu(uses_onednn, is_half, layer.hidden_size, length, batch_size):
        return "torch's kernel is at least as fast at this size"
    return backends.get_unavailable_reason(data.device)


def is_exporting_to_onnx() -> bool:
    return (_is_compiling() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def may_need_backward(layer: Any, data: Tensor, hx: Any, weights: Iterable[Any] | None = None) -> bool:
    """Whether backward may follow this call. ``weights`` default to those of the module ``layer``."""
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    if weights is None:
        weights = chain(layer.parameters(), vars(layer).values())  # evaluates no parametrization
    tensors = chain(weights, hx if isinstance(hx, (tuple, list)) else (hx,), (data,))
    return any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


def get_autocast_matmul_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype to which autocast casts the matmuls of ``input``, or None."""
    if is_any_autocast_enabled() and input.dtype != torch.float64 and is_autocast_enabled(input):
        return torch.get_autocast_dtype(input.device.type)
    return None


def get_autocast_dtype(data: Tensor) -> torch.dtype | None:
    """The dtype of a layer's call under autocast. torch gives cuDNN float16, even under bfloat16 autocast."""
    dtype = get_autocast_matmul_dtype(data)
    return torch.float16 if dtype is not None and data.is_cuda and torch.backends.cudnn.enabled else dtype


def prepare_for_cudnn(layer: Any, input: Any, hx: Any) -> Any:
    """The module to give to torch's ``forward``. cuDNN has no backward after a forward in `eval()` mode.

    A shallow copy in training mode and without dropout computes the same, and is thread-safe.
    """
    data = input.data if isinstance(input, PackedSequence) else input
    if layer.training or not (
        isinstance(data, Tensor) and data.is_cuda and may_need_backward(layer, data, hx)
    ):
        return layer
    shallow_copy = object.__new__(type(layer))
    shallow_copy.__dict__.update(layer.__dict__, training=True, dropout=0.0)
    return shallow_copy
