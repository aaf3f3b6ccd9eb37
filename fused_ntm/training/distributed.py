"""Data-parallel training over the default process group, or in a single process."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fused_ntm.training.validation import choose_device

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. Every rank must make the same calls in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls, device: str | torch.device | None = None) -> "DistributedContext":
        """Use the default process group, and under ``torchrun`` initialize it if necessary."""
        selected_device = choose_device(device)
        if not dist.is_available():
            return cls(selected_device)
        is_torchrun = dist.is_torchelastic_launched()
        has_index = device is not None and torch.device(device).index is not None
        if is_torchrun and selected_device.type == "cuda" and not has_index:
            selected_device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        if is_torchrun and not dist.is_initialized():
            if selected_device.type == "cuda":
                torch.cuda.set_device(selected_device)  # where NCCL puts the objects that it sends
            # DDP would import this later, and its default arguments would then keep the group's threads
            # alive into Python's shutdown, where they can abort the process.
            import_module("torch.distributed.nn")
            dist.init_process_group("nccl" if selected_device.type == "cuda" else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        if not dist.is_initialized():
            return cls(selected_device)
        return cls(selected_device, dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        """Only rank 0 reads and writes the run directory."""
        return self.rank == 0

    def check_batch_size(self, batch_size: int) -> None:
        if batch_size % self.world_size:
            raise ValueError(f"batch_size {batch_size} is not divisible by the {self.world_size} processes")

    def share(self, tensor: Tensor, dim: int) -> Tensor:
        """Return this rank's slice of a global batch, whose batch dimension is ``dim``."""
        self.check_batch_size(tensor.shape[dim])
        return tensor if self.world_size == 1 else tensor.chunk(self.world_size, dim)[self.rank]

    def wrap_model(self, model: nn.Module) -> nn.Module:
        """Return a module whose backward averages the gradients of ``model`` over the ranks."""
        return model if self.world_size == 1 else nn.parallel.DistributedDataParallel(model)

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor / self.world_size

    def run_on_main_process(self, function: Callable[[], _Result]) -> _Result:
        """Call ``function`` on rank 0, and broadcast its result or its exception to every rank."""
        if self.world_size == 1:
            return function()
        result_and_error: list[Any] = [None, None]
        if self.is_main_process:
            try:
                result_and_error[0] = function()
            except Exception as error:
                result_and_error[1] = error
        dist.broadcast_object_list(result_and_error)
        if result_and_error[1] is not None:
            raise result_and_error[1]
        return result_and_error[0]
