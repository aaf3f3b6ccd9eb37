"""The base class of tasks."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fused_ntm.tasks import presets
from fused_ntm.tasks.recipe import Recipe
from fused_ntm.training.validation import check_integer, validate_integer

MAX_SIZE = 100_000  # of each size, and of their product
# Sizes are passed by keyword to functions that have these parameters.
_RESERVED_NAMES = ("batch_size", "model", "run", "seed", "sequences", "stream", "task")


class Batch(NamedTuple):
    """Sequences of one length. The model is scored on its last outputs, as many as ``target`` has steps."""

    input: Tensor  # [T, B, input_size]
    target: Tensor  # [answer steps, B, output_size], zeros and ones

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Batch":
        return Batch(*(tensor.to(device, dtype, non_blocking=True) for tensor in self))

    def select_answer_steps(self, output: Tensor) -> Tensor:
        """The part of a model's output that is compared with ``target``."""
        return output[-self.target.shape[0] :]


class Size(NamedTuple):
    """A dimension along which a task's sequences vary, such as their length."""

    low: int  # training samples it uniformly from `low` to `high`, once per batch
    high: int
    shown: tuple[int, ...] = ()  # the values that `Run.report` scores, in addition to `high`
    minimum: int = 1  # the smallest valid value


class Task(ABC):
    """A subclass sets the first three attributes, usually `sizes` too, and defines `sample`."""

    name: ClassVar[str]
    input_size: ClassVar[int]
    output_size: ClassVar[int]
    sizes: ClassVar[Mapping[str, Size]] = {}
    solved_bits: ClassVar[float] = 0.05  # training ends below this cost or excess, at the largest sizes
    recipes: ClassVar[presets.Presets] = presets.GENERIC

    @abstractmethod
    def sample(self, batch_size: int, *args: Any, **sizes: Any) -> Batch:
        """A batch on the CPU, sampled with torch's global generator. Takes a keyword for each of `sizes`."""

    def recipe(self, model: str, preset: str) -> Recipe:
        """Override this to change the network, the optimizer or the budget."""
        return self.recipes[preset][model]

    def optimal_output(self, batch: Batch) -> Tensor | None:
        """The best possible logits, for a task whose answers are partly random."""
        return None

    def check_attributes(self) -> None:
        """Raise `TypeError` or `ValueError` for an invalid attribute of a subclass."""
        class_name = type(self).__name__
        for attribute in ("name", "input_size", "output_size"):
            if not hasattr(self, attribute):
                raise TypeError(f"{class_name} must set {attribute}")
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w .+-]*", self.name):
            raise ValueError(f"{class_name}.name must be a valid directory name, got {self.name!r}")
        for attribute in ("input_size", "output_size"):
            check_integer(f"{class_name}.{attribute}", getattr(self, attribute), 1)
        for name, size in self.sizes.items():
            label = f"{class_name}.sizes[{name!r}]"
            if name in _RESERVED_NAMES:
                raise ValueError(f"{label} needs another name: {', '.join(_RESERVED_NAMES)} are reserved")
            if not isinstance(size, Size):
                raise TypeError(f"{label} must be a tasks.Size, got {size!r}")
            check_integer(f"{label}.low", size.low, 0)
            check_integer(f"{label}.high", size.high, size.low, MAX_SIZE)

    def sample_training_batch(self, batch_size: int) -> Batch:
        sizes = {name: int(torch.randint(size.low, size.high + 1, ())) for name, size in self.sizes.items()}
        return self.sample(batch_size, **sizes)

    def sample_checked_batch(self, batch_size: int, **sizes: int) -> Batch:
        """`sample`, with validation of the types, shapes and values that it returns."""
        batch, label = self.sample(batch_size, **sizes), f"{type(self).__name__}.sample"
        if not isinstance(batch, Batch):
            raise TypeError(f"{label} must return a tasks.Batch, got {type(batch).__name__}")
        for name, tensor, width in zip(batch._fields, batch, (self.input_size, self.output_size)):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{label} must return a tensor as its {name}, got {type(tensor).__name__}")
            if tensor.shape[1:] != (batch_size, width) or not 0 < len(tensor) <= len(batch.input):
                raise ValueError(
                    f"{label} must return its {name} in the shape [steps, {batch_size}, {width}], with at "
                    f"least one step and no more than the input's; got {list(tensor.shape)}"
                )
            if not tensor.is_floating_point():
                raise TypeError(f"{label} must return a floating-point {name}, got {tensor.dtype}")
        if not ((batch.target == 0) | (batch.target == 1)).all():
            raise ValueError(f"{label} must return a target of zeros and ones")
        return batch

    def resolve_sizes(self, requested_sizes: Mapping[str, int]) -> dict[str, int]:
        """Validate ``requested_sizes``, and set each missing size to the largest that is trained on."""
        sizes = {name: size.high for name, size in self.sizes.items()}
        for name, value in requested_sizes.items():
            if name not in self.sizes:
                raise ValueError(
                    f"the {self.name} task has no {name}; it has: {', '.join(self.sizes) or 'none'}"
                )
            sizes[name] = validate_integer(
                name, value, min(self.sizes[name].minimum, self.sizes[name].low), MAX_SIZE
            )
        if requested_sizes and math.prod(sizes.values()) > MAX_SIZE:
            raise ValueError(f"{' times '.join(sizes)} must be at most {MAX_SIZE:,}, got {sizes}")
        return sizes
