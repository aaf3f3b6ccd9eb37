"""The bound on a result's error against float64: a small multiple of the reference's error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_ntm.reference.dtypes import get_compute_dtype

ARITHMETIC_FACTOR = 8  # on the reference's error in float32 or float64; allows any summation order
ROUNDING_FACTOR = 3  # on its error in half precision, where a kernel should round only once


class Error(NamedTuple):
    """The absolute error of one output or gradient against float64, and its bounds."""

    name: str
    largest: float
    rms: float
    largest_bound: float
    rms_bound: float

    @property
    def share(self) -> float:
        """The larger ratio of an error to its bound. The check fails above 1."""
        return max(self.largest / self.largest_bound, self.rms / self.rms_bound)

    def __str__(self) -> str:
        return (
            f"{self.name}: largest error {self.largest:.1e} (bound {self.largest_bound:.1e}), "
            f"RMS {self.rms:.1e} (bound {self.rms_bound:.1e})"
        )


def perturb_tensor(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Adds about ±1 ULP of the compute dtype. Integer values stay: a gate of exactly 1 is an edge case."""
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.to(get_compute_dtype(tensor.dtype))
    signs = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu").to(tensor)
    perturbed = tensor + tensor * signs * torch.finfo(tensor.dtype).eps
    return torch.where(tensor == tensor.round(), tensor, perturbed)


def _compute_norms(values: Tensor, mask: Tensor) -> Tensor:
    """The maximum magnitude and the RMS of ``values[mask]``."""
    values = torch.where(mask & values.isfinite(), values, 0).abs()
    maximum = values.max().item() if values.numel() else 0.0
    rms = maximum * (values / maximum).norm().item() / math.sqrt(mask.sum()) if maximum else 0.0
    return torch.tensor([maximum, rms], dtype=torch.float64, device="cpu")


def measure_error(
    name: str,
    actual: Tensor,
    *,
    exact: Tensor,
    reference: Tensor,
    perturbed: Sequence[Tensor],
    mask: Tensor,
    output_scale: float,
    reduction_length: int,
) -> Error:
    """The error of ``actual`` against ``exact``, and its bounds. All tensors have one shape.

    Args:
        name: the label of the result
        actual: the candidate's result
        exact: the reference's result in float64
        reference: the reference's result in the dtype of ``actual``
        perturbed: the reference's results on perturbed inputs. The error of ``reference`` alone may be small
            by chance, and is 0 in float64.
        mask: true for the elements to compare
        output_scale: the magnitude of terms that may cancel
        reduction_length: the largest number of terms in a sum
    """
    magnitude = _compute_norms(exact, mask)
    storage, compute = torch.finfo(reference.dtype), torch.finfo(perturbed[0].dtype)
    reference_error, *errors = [_compute_norms(x.double() - exact, mask) for x in (reference, *perturbed)]
    # torch sums pairwise. A sequential sum is also correct, but its error grows as sqrt(reduction_length).
    growth = max(1.0, math.sqrt(reduction_length) / ARITHMETIC_FACTOR)
    min_error = growth * compute.eps / 2 * magnitude.clamp_min(output_scale) + compute.tiny
    if storage.bits >= compute.bits:
        bound = ARITHMETIC_FACTOR * torch.stack([reference_error, *errors, min_error]).amax(0)
    else:
        rounding = torch.maximum(reference_error, storage.eps / 4 * (magnitude + storage.tiny))
        bound = ARITHMETIC_FACTOR * torch.stack([*errors, min_error]).amax(0) + ROUNDING_FACTOR * rounding
    return Error(name, *_compute_norms(actual.double() - exact, mask).tolist(), *bound.tolist())
