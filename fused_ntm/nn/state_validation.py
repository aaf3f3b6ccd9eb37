"""Validation of a user's `NTMState`, and its conversion to the tensors that the ops take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_ntm._torch import are_dense_tensors, is_eager
from fused_ntm.nn.packed_input import PackedInput
from fused_ntm.nn.state import NTMState
from fused_ntm.ops._library.dispatch_cache import DispatchCache
from fused_ntm.ops.ntm import get_state_shapes
from fused_ntm.reference.dtypes import get_compute_dtype, upcast_tensors
from fused_ntm.reference.ntm import StateTensors
from fused_ntm.reference.validation import check_tensor
from fused_ntm_kernels.interface import NTMShape

_VALIDATED_STATES: DispatchCache[bool] = DispatchCache()


def _check_state(
    tensors: Sequence[Any],
    shape: NTMShape,
    is_built_in: bool,
    batch_shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """``tensors`` are an `NTMState`'s, flattened."""
    memory_shape, _, reads_shape, *controller_shapes = get_state_shapes(shape)
    weight_shapes = [
        (count, shape.num_memory_rows) for count in (shape.num_read_heads, shape.num_write_heads)
    ]
    shapes = memory_shape, *weight_shapes, reads_shape
    for name, tensor, size in zip(NTMState._fields, tensors, shapes):
        check_tensor(f"state.{name}", tensor, (*batch_shape, *size), dtype, device)
    controller_state = tensors[len(shapes) :]
    if is_built_in and len(controller_state) != len(controller_shapes):
        raise ValueError(
            f"state.controller must hold {len(controller_shapes)} tensors, got {len(controller_state)}"
        )
    for index, tensor in enumerate(controller_state):
        name = f"state.controller[{index}]"
        if is_built_in:
            check_tensor(name, tensor, (*batch_shape, *controller_shapes[index]), dtype, device)
        elif not isinstance(tensor, Tensor) or tensor.shape[: len(batch_shape)] != batch_shape:
            actual = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(
                f"state.controller must hold tensors with the batch as their first axis; {name} is {actual}"
            )


def pack_state(
    state: Any, shape: NTMShape, is_built_in: bool, packed: PackedInput, parameter_dtype: torch.dtype
) -> StateTensors:
    """Validate ``state``. Returns its tensors in packed order, with the head weights concatenated."""
    if not isinstance(state, (tuple, list)) or len(state) != 5 or not isinstance(state[4], (tuple, list)):
        raise TypeError(
            "state must be an NTMState: four tensors and a tuple of the controller's tensors; "
            f"got {type(state).__name__}"
        )
    tensors, dtype = (*state[:4], *state[4]), get_compute_dtype(parameter_dtype)
    if dtype != parameter_dtype and getattr(state[0], "dtype", None) == parameter_dtype:
        tensors = tuple(upcast_tensors(tensors))  # FSDP's mixed precision casts every input
    batch_shape = () if packed.is_unbatched else (packed.batch_size,)
    expected, can_cache = (shape, is_built_in, batch_shape, dtype, packed.data.device), is_eager()
    if not (can_cache and _VALIDATED_STATES.get(expected, tensors)):
        _check_state(tensors, *expected)
        if can_cache and are_dense_tensors(tensors):
            _VALIDATED_STATES.put(expected, tensors, True)
    tensors = tensors[0], torch.cat(tensors[1:3], -2), *tensors[3:]
    return tensors if packed.is_in_packed_order else tuple([packed.sort_batch(tensor) for tensor in tensors])
