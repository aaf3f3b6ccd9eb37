"""How the steps of a batch of sequences are packed into rows."""

from typing import NamedTuple

from torch import Tensor


class SequenceMetadata(NamedTuple):
    """Where step t of sequence b lies: row ``offsets[t] + b``, as in a ``PackedSequence``.

    The three int64 tables are on the data's device. They are None when all sequences have T steps;
    the row is then ``t * B + b``, and the checkpoint ``t // CHECKPOINT_INTERVAL * B + b``.
    """

    max_length: int  # T, the longest sequence's
    batch_size: int
    offsets: Tensor | None  # [T + 1]
    lengths: Tensor | None  # [B], from longest to shortest, each at least 1
    checkpoint_offsets: Tensor | None  # [ceil(T / CHECKPOINT_INTERVAL) + 1], used like `offsets`
    reset: Tensor | None  # [R] bool, contiguous: this step starts from the reset state
