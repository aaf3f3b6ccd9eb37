"""An online softmax along rows that may be longer than a tile.

Its *statistics* are three [H, 1] tiles: the maximum logit, the sum of ``exp(logit - maximum)``, and for
backward the same sum weighted by the gradient of the result.
"""

import triton
import triton.language as tl

from fused_ntm_kernels.gpu.primitives.tiling import sum_pair


@triton.jit
def init_online_softmax(HEADS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    zeros = tl.full((HEADS, 1), 0, DTYPE)
    return zeros - float("inf"), zeros, zeros


@triton.jit
def update_online_softmax(
    statistics: tl.tuple, logits: tl.tensor, mask: tl.tensor, grad: tl.tensor
) -> tl.tuple:
    """Add the columns of one tile that ``mask`` selects to the statistics. ``grad`` may be None."""
    previous_maximum, total, weighted_total = statistics
    logits = tl.where(mask, logits, float("-inf"))
    # A GPU's maximum drops a NaN, which still reaches every result through the total.
    maximum = tl.maximum(previous_maximum, tl.max(logits, 1, keep_dims=True))
    terms, rescale = tl.exp(logits - maximum), tl.exp(previous_maximum - maximum)
    if grad is None:
        tile_total = tl.sum(terms, 1, keep_dims=True)
    else:
        tile_total, tile_weighted_total = sum_pair(terms, terms * grad, 1)
        weighted_total = weighted_total * rescale + tile_weighted_total
    return maximum, total * rescale + tile_total, weighted_total


@triton.jit
def softmax(logits: tl.tensor, mask: tl.tensor, statistics: tl.tuple) -> tl.tensor:
    return tl.exp(tl.where(mask, logits, float("-inf")) - statistics[0]) * (1 / statistics[1])


@triton.jit
def softmax_backward(grad: tl.tensor, result: tl.tensor, mean_grad: tl.tensor) -> tl.tensor:
    """``mean_grad`` is the sum of ``grad * result`` over the whole row."""
    return result * (grad - mean_grad)
