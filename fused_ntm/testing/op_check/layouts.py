"""Copies of tensors with other strides, in padded buffers that expose out-of-bounds accesses."""

import torch
from torch import Tensor

LAYOUTS = ("contiguous", "transposed", "sliced")
_GUARD_SIZE = 64  # elements before and after a tensor; a multiple of 16, so that aligned fast paths run


def copy_as_bytes(tensor: Tensor) -> Tensor:
    """For bitwise comparisons, in which NaN equals itself."""
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


class GuardedBuffers:
    """Copies tensors into one of `LAYOUTS`, and detects later writes to their buffers."""

    def __init__(self, layout: str) -> None:
        self.layout = layout
        self.buffers: dict[int, tuple[Tensor, Tensor]] = {}  # by address: the buffer and its initial bytes

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        is_sliced = self.layout == "sliced"
        axes = range(tensor.dim()) if self.layout == "transposed" else reversed(range(tensor.dim()))
        strides, extent = [0] * tensor.dim(), 2 if is_sliced else 1
        for axis in axes:
            strides[axis] = extent
            extent = extent * max(tensor.shape[axis], 1) + 3 * is_sliced
        fill_value = torch.nan if tensor.is_floating_point() else 1
        buffer = tensor.new_full((extent + 2 * _GUARD_SIZE,), fill_value)
        view = buffer.as_strided(tensor.shape, strides, _GUARD_SIZE + is_sliced).copy_(tensor).detach()
        self.buffers[view.untyped_storage().data_ptr()] = buffer, copy_as_bytes(buffer)
        return view

    def is_modified(self, view: Tensor) -> bool:
        buffer, initial_bytes = self.buffers[view.untyped_storage().data_ptr()]
        return not torch.equal(buffer.view(torch.uint8), initial_bytes)
