"""The argument tuples of the LSTM and GRU sequence kernels."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class RNNWeights(NamedTuple):
    """One contiguous tensor per direction, of any one dtype."""

    hidden: Sequence[Tensor]  # [G·U, P]
    hidden_bias: Sequence[Tensor]  # [G·U]; none without bias
    projection: Sequence[Tensor]  # [P, U]; none without `proj_size`


class RNNState(NamedTuple):
    """A recurrent layer's state, or its gradient: contiguous, in the compute dtype. None reads as zeros."""

    hidden: Tensor | None  # [D, B, P]
    cell: Tensor | None  # [D, B, U]; None without `has_cell_state`


class RNNSavedTensors(NamedTuple):
    gates: Tensor  # [R, D, G·U] activated; the launcher's `input_projection` itself
    cell_intermediate: Tensor  # [R, D, U] as in NTMSavedTensors
    previous_hidden: Tensor  # [R, D, P]
    unprojected_hidden: Tensor  # [R, D, U] the LSTM's output before its projection; else empty


class RNNGradients(NamedTuple):
    """In the compute dtype, but a half-precision layer's gates keep theirs with ``HAS_HALF_GRADIENTS``."""

    input_gates: Tensor  # [R, D, G·U]
    hidden_gates: Tensor  # [R, D, G·U]; the same tensor without `has_separate_hidden_gates`
    projected_hidden: Tensor  # [R, D, P] the whole gradient of each output; empty without a projection
    initial_state: RNNState
