"""The dispatch of an LSTM or GRU call on a GPU, by the tuning tables. Importing this loads Triton."""

import torch
from torch import nn

from fused_ntm.backends import Explanation
from fused_ntm.nn.rnn_dispatch import RNNOptions
from fused_ntm_kernels.gpu.rnn.config import MAX_HIDDEN_SIZES, STEPWISE, LayerKey, get_precision
from fused_ntm_kernels.gpu.rnn.launchers import select_config
from fused_ntm_kernels.gpu.rnn.tuning_table import Match, find_entry

_UNTUNED_REASON = "no tuning table covers this layer on this GPU; `fused-ntm tune` writes one"


def _describe_call(
    module: nn.RNNBase | RNNOptions, dtype: torch.dtype, batch_size: int
) -> tuple[LayerKey, int]:
    """The table's key, and the number of sequences with both directions counted."""
    key = LayerKey(module.mode, get_precision(dtype), module.hidden_size)
    return key, batch_size * (1 + module.bidirectional)


def _find_match(
    module: nn.RNNBase | RNNOptions, key: LayerKey, sequence_count: int, device: torch.device
) -> Match | None:
    return None if module.proj_size else find_entry(key, sequence_count, device)


def get_cudnn_reason(
    module: nn.RNNBase | RNNOptions,
    dtype: torch.dtype,
    device: torch.device,
    batch_size: int,
    length: int,
    mode: str,
) -> str | None:
    """Why cuDNN runs this call; None if a table shows the fused kernel to be faster in this ``mode``."""
    key, sequence_count = _describe_call(module, dtype, batch_size)
    match = _find_match(module, key, sequence_count, device)
    if match is None:
        is_tunable = not module.proj_size and key.hidden_size <= MAX_HIDDEN_SIZES.get(key.precision, 0)
        return (
            _UNTUNED_REASON
            if is_tunable
            else "no persistent kernel takes this layer's size, dtype or projection"
        )
    min_batch_size, max_batch_size = match.entry.batch_sizes
    if not min_batch_size <= sequence_count <= max_batch_size:
        return (
            f"the tuning table {match.path} does not cover this batch size; `fused-ntm tune --batch` adds it"
        )
    if match.entry.forward is None:
        return f"no kernel passed its check at this size, by the tuning table {match.path}"
    min_length = match.entry.min_lengths[mode]
    if min_length is None or length < min_length:
        return f"cuDNN is at least as fast at this size, by the tuning table {match.path}"
    return None


def explain_fused(
    module: nn.RNNBase | RNNOptions, dtype: torch.dtype, device: torch.device, batch_size: int, reason: str
) -> Explanation:
    """The explanation of a call that the Triton kernels run for ``reason``."""
    key, sequence_count = _describe_call(module, dtype, batch_size)
    config = select_config(key, module.proj_size, sequence_count, device, False)
    route = "the whole sequence in one fused launch per layer"
    if config.variant == STEPWISE:
        route = "one fused launch per step, as the layer is too large for one thread block"
    elif config.group_size > 1:
        route += f", with the hidden units partitioned over {config.group_size} thread blocks"
    match = _find_match(module, key, sequence_count, device)
    source = "untuned" if match is None else f"configured by the tuning table {match.path}"
    return Explanation("triton", route, f"{reason}; {source}")
