"""Random numbers that depend on a seed and a step alone, so that a checkpoint needs no generator state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

_CPU = torch.device("cpu")


class RandomStream(IntEnum):
    """Independent streams derived from one seed. Stored runs depend on these values."""

    INITIALIZATION = 0
    TRAINING = 1
    VALIDATION = 2
    EVALUATION = 3
    SHUFFLE = 4  # of an epoch's examples
    MODEL_SELECTION = 5  # the fixed sequences that select a task's best model


@contextmanager
def use_seed(seed: int, stream: RandomStream, device: torch.device = _CPU) -> Iterator[Callable[[int], None]]:
    """Seed torch's generators of the CPU and ``device``, and restore their states afterwards.

    Yields ``seed_step(step)``, which reseeds them for ``step``.
    """
    base_seed = int(np.random.SeedSequence([stream, seed]).generate_state(1)[0])
    gpu_indices = [device.index] if device.type == "cuda" else []

    def seed_step(step: int) -> None:
        # Not torch.manual_seed, which visits every device type and takes as long as a small step.
        torch.default_generator.manual_seed(base_seed + step)
        for index in gpu_indices:
            torch.cuda.default_generators[index].manual_seed(base_seed + step)

    with torch.random.fork_rng(gpu_indices, device_type="cuda"):
        seed_step(0)
        yield seed_step
