"""`patch_torch`: dispatcher kernels that give the ATen LSTM and GRU ops the drop-in layers' dispatch."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import has_torch_function

from fused_ntm import backends
from fused_ntm._torch import (
    are_dense_tensors,
    disable_dynamo,
    get_keys_below_backend_select,
    get_redispatch,
    has_dispatch_modes,
    has_saved_tensor_hooks,
    is_any_autocast_enabled,
    is_eager,
    is_intercepted,
    override_layer_function,
    unregister_kernels,
)
from fused_ntm.nn.rnn_dispatch import RNNOptions, get_torch_kernel_reason, may_need_backward
from fused_ntm.nn.rnn_stack import run_fused_rnn
from fused_ntm_kernels.interface import CELLS

_OPS = torch.ops.aten.lstm.input, torch.ops.aten.lstm.data, torch.ops.aten.gru.input, torch.ops.aten.gru.data
_PYTHON_DISPATCHER = DispatchKey.PythonDispatcher
# One composite kernel serves every autograd key, so it is still found under the meta device's.
_COMPOSITE_KEYS = DispatchKeySet(DispatchKey.AutogradMeta)
_STATE_TYPES = {"lstm": tuple, "gru": Tensor}  # of the argument hx
_CUDNN: Any = torch.backends.cudnn
_MKLDNN: Any = torch.backends.mkldnn
_MAX_SIGNATURE_COUNT = 4096

_lock = threading.Lock()
_handles: set["PatchHandle"] = set()
_library: torch.library.Library | None = None
_suspensions: list[None] = []  # an element for each open `suspend_patch` block
# Calls that go to torch, which are recognized faster than they are dispatched anew.
_torch_signatures: set[Hashable] = set()


class PatchHandle:
    """One `patch_torch` call. As a context manager, it calls `remove` on exit."""

    def remove(self) -> None:
        """End this patch. torch's kernels run again once every patch has ended, in any order."""
        global _library
        with _lock:
            _handles.discard(self)
            if not _handles:
                for name in _STATE_TYPES:
                    override_layer_function(name, None)
            # Another thread may be about to enter a kernel, which the dispatcher would free under it.
            # The kernels then stay registered, and pass every call on.
            if not _handles and _library is not None and threading.active_count() == 1:
                unregister_kernels(_library, _OPS)
                _library = None

    def __enter__(self) -> "PatchHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def patch_torch() -> PatchHandle:
    """Make every `torch.nn.LSTM` and `GRU` in the process dispatch as `fused_ntm.LSTM` and `GRU` do.

    No module changes. The patch holds in every thread, from this call until the returned handle's
    ``remove()`` or the end of its ``with`` block.
    """
    global _library
    handle = PatchHandle()
    with _lock:
        _library = _library or _register_kernels()
        for name in _STATE_TYPES:
            override_layer_function(name, _make_shortcut(name))
        _handles.add(handle)
        _torch_signatures.clear()
    return handle


def is_patched() -> bool:
    return bool(_handles) and not _suspensions


@contextmanager
def suspend_patch() -> Iterator[None]:
    """Give torch's layers their own kernels in the block, to time them as a baseline."""
    _suspensions.append(None)
    try:
        yield
    finally:
        _suspensions.pop()
        _torch_signatures.clear()  # the block may have written a tuning table


@lru_cache(maxsize=256)
def _make_options(
    mode: str,
    weight_shape: Sequence[int],
    bias: bool,
    num_layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool = False,
) -> RNNOptions:
    """``weight_shape`` is that of W_hh, and the arguments after it are the ATen op's."""
    gate_size, output_size = weight_shape
    hidden_size = gate_size // CELLS[mode.lower()].gate_count
    proj_size = 0 if output_size == hidden_size else output_size
    return RNNOptions(
        mode, hidden_size, proj_size, bias, num_layers, dropout, training, bidirectional, batch_first
    )


def _get_signature(mode: str, is_packed: bool, arguments: Sequence[Any]) -> Hashable | None:
    """All that the dispatch of an ATen op's call depends on, or None if the result must not be cached."""
    if backends.requested_backend != "auto" or is_any_autocast_enabled():
        return None
    data, hx, weights = arguments[0], arguments[1 + is_packed], arguments[2 + is_packed]
    if data.is_cpu:
        settings: Any = torch.get_num_threads(), _MKLDNN.enabled, torch.is_grad_enabled()
    else:
        settings = data.device, _CUDNN.rnn.fp32_precision, may_need_backward(None, data, hx, weights)
    packing = is_packed and (arguments[1].shape, hx[0].shape)
    # The last two arguments hold the directions and, if the input is padded, the order of its axes.
    return mode, data.shape, data.dtype, weights[1].shape, arguments[-2:], packing, settings


def _dispatch_call(
    mode: str, is_packed: bool, arguments: Sequence[Any], signature: Hashable | None
) -> tuple[Tensor, ...] | None:
    data, hx, weights = arguments[0], arguments[1 + is_packed], arguments[2 + is_packed]
    # A dispatch mode sees torch's ops, except in a checkpoint: the mode may cover only one of its passes.
    if is_intercepted() or (has_dispatch_modes() and not has_saved_tensor_hooks()):
        return None
    if not are_dense_tensors((data, *weights, hx) if isinstance(hx, Tensor) else (data, *weights, *hx)):
        return None
    options = _make_options(mode, weights[1].shape, *arguments[3 + is_packed :])
    input = PackedSequence(data, arguments[1]) if is_packed else data
    if data.dim() != 3 - is_packed or options.num_layers < 1 or len(weights) % options.num_layers:
        return None
    if get_torch_kernel_reason(options, input, hx, weights):
        if len(_torch_signatures) >= _MAX_SIGNATURE_COUNT:
            _torch_signatures.clear()
        if signature is not None:
            _torch_signatures.add(signature)
        return None
    output, state = run_fused_rnn(options, weights, input, hx, None)
    return output.data if is_packed else output, *(state if isinstance(state, tuple) else (state,))


def _try_fused(mode: str, is_packed: bool, arguments: Sequence[Any]) -> tuple[Tensor, ...] | None:
    """The results of an ATen op's call, or None if torch's kernel is to compute them."""
    if not _handles or _suspensions:
        return None
    try:
        signature = _get_signature(mode, is_packed, arguments)
        return (
            None if signature in _torch_signatures else _dispatch_call(mode, is_packed, arguments, signature)
        )
    except (TypeError, ValueError, IndexError, AttributeError):  # torch accepts more, or has its own message
        return None


def _make_kernel(op: Any, torch_keys: DispatchKeySet | None) -> Callable[..., Any]:
    """``torch_keys`` select torch's kernel. None means the call's own keys below ``BackendSelect``."""
    mode, is_packed = op.__name__.partition(".")[0].upper(), op.__name__.endswith(".data")
    lower_keys, redispatch = get_keys_below_backend_select(), get_redispatch(op)

    def run_kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        if keys.has(_PYTHON_DISPATCHER):  # a tracer, which prefers the op's decomposition in Python
            if torch_keys is not None:
                return op.decompose(*arguments)
            return redispatch((keys & lower_keys).add(_PYTHON_DISPATCHER), *arguments)
        results = _try_fused(mode, is_packed, arguments)
        return results or redispatch(keys & lower_keys if torch_keys is None else torch_keys, *arguments)

    return disable_dynamo(run_kernel)


@cache
def _make_shortcut(name: str) -> Callable[..., Any]:
    """What torch's layers call in place of ``torch.<name>``, without the dispatcher's call into Python."""
    torch_function, ops = getattr(torch, name), getattr(torch.ops.aten, name)
    state_type: Any = _STATE_TYPES[name]
    mode, redispatches = name.upper(), (get_redispatch(ops.input), get_redispatch(ops.data))

    def run_shortcut(*arguments: Any, **keywords: Any) -> Any:
        if is_eager() and len(arguments) == 9:
            is_packed = isinstance(arguments[3], list)
            data, hx, weights = arguments[0], arguments[1 + is_packed], arguments[2 + is_packed]
            if type(data) is Tensor and (data.is_cpu or data.is_cuda) and type(hx) is state_type:
                results = _try_fused(mode, is_packed, arguments)
                if results or not has_torch_function([*weights, *hx] if state_type is tuple else weights):
                    return results or redispatches[is_packed](_COMPOSITE_KEYS, *arguments)
        return torch_function(*arguments, **keywords)

    return run_shortcut


def _register_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for op in _OPS:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(op, _make_kernel(op, _COMPOSITE_KEYS), key, with_keyset=True)
        # Inference mode skips the autograd keys. Under the CPU or CUDA key, a kernel would make
        # torch.export treat the op as a primitive and change its decomposition.
        library.impl(op, _make_kernel(op, None), "BackendSelect", with_keyset=True)
    return library
