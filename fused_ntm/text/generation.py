"""Incremental generation: each token is decoded once, and the recurrent state is kept."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from fused_ntm.text.decoding import Decoder
from fused_ntm.text.detokenizer import CharacterDetokenizer, WordDetokenizer
from fused_ntm.text.tokens import END, remove_control_characters
from fused_ntm.text.vocabulary import END_ID, UNKNOWN_ID, Vocabulary
from fused_ntm.training import RunError
from fused_ntm.training.validation import check_integer

DEFAULT_LENGTHS = {"words": 500, "chars": 2500}  # in tokens
MAX_LENGTH = 1_000_000


class Suggestion(NamedTuple):
    token: str
    probability: float  # conditional on the token being in the vocabulary


class Draft:
    """A story in progress. ``str(draft)`` is its text, and ``ended`` is true after the end token."""

    def __init__(self, decoder: Decoder, vocabulary: Vocabulary) -> None:
        self._decoder, self.vocabulary = decoder, vocabulary
        self.ended = False
        self._detokenizer = WordDetokenizer() if vocabulary.unit == "words" else CharacterDetokenizer()
        self._state: Any = None
        self._logits = np.empty(0)
        self._pending_ids = [END_ID]

    def __str__(self) -> str:
        return str(self._detokenizer)

    def copy(self) -> "Draft":
        """An independent draft with the same text and state."""
        duplicate = copy.copy(self)
        duplicate._detokenizer, duplicate._pending_ids = (
            copy.deepcopy(self._detokenizer),
            list(self._pending_ids),
        )
        return duplicate

    def type(self, text: str) -> "Draft":
        """Append ``text`` verbatim, including words that are not in the vocabulary."""
        text = remove_control_characters(text)
        if self._detokenizer.is_empty:
            text = text.lstrip()
        if tokens := self.vocabulary.split_text(text):
            self._detokenizer.append_text(text, tokens)
            self._pending_ids += self.vocabulary.encode_tokens(tokens)
            self.ended = False
        return self

    def pick(self, token: str) -> "Draft":
        """Append one token of the vocabulary, as `suggest` returns it."""
        (token_id,) = self.vocabulary.encode_tokens([token])
        if token_id == UNKNOWN_ID:
            raise ValueError(f"token {token!r} is not in the vocabulary: append it with type()")
        self._append_token(token_id)
        return self

    def suggest(self, top: int = 10) -> list[Suggestion]:
        """The ``top`` most probable next tokens, in descending order of probability."""
        check_integer("top", top, 1)
        with torch.inference_mode():
            logits = self._compute_logits().astype(np.float64)
        weights = np.exp(logits - logits.max())
        top_ids = np.argsort(-logits, kind="stable")[: min(top, np.isfinite(logits).sum())]
        probabilities = weights[top_ids] / weights.sum()
        return [
            Suggestion(self.vocabulary.tokens[token_id], float(p))
            for token_id, p in zip(top_ids, probabilities)
        ]

    def generate(
        self,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        length: int | None = None,
        seed: int | None = None,
    ) -> "Draft":
        """Sample tokens until the end token or ``length``.

        Args:
            temperature: divides the logits; 0 selects greedy decoding
            top_k: sample only from this many most probable tokens; by default from all
            length: the maximum number of new tokens; by default 500 words or 2,500 characters
            seed: makes the story reproducible
        """
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
        length = DEFAULT_LENGTHS[self.vocabulary.unit] if length is None else length
        check_integer("length", length, 1, MAX_LENGTH)
        if top_k is not None:
            check_integer("top_k", top_k, 1)
        if seed is not None:
            check_integer("seed", seed, 0)
        rng = np.random.default_rng(seed)
        with torch.inference_mode():
            for _ in range(length):
                if self.ended:
                    break
                self._append_token(sample_token(self._compute_logits(), temperature, top_k, rng))
        return self

    def _append_token(self, token_id: int) -> None:
        token = self.vocabulary.tokens[token_id]
        self.ended = token == END
        if self.ended:
            self._detokenizer.end_clause()
        else:
            self._detokenizer.append_token(token, self.vocabulary)
            self._pending_ids.append(token_id)

    def _compute_logits(self) -> np.ndarray:
        if self._pending_ids:
            logits, state = self._decoder(self._pending_ids, self._state)
            if not math.isfinite(logits.max()):
                raise RunError("the model's logits are not finite: train it with a lower learning_rate")
            self._logits, self._state, self._pending_ids = logits, state, []
            self._logits[UNKNOWN_ID] = -np.inf
            if self._detokenizer.is_empty:
                self._logits[END_ID] = -np.inf  # a story has at least one token
        return self._logits


def sample_token(logits: np.ndarray, temperature: float, top_k: int | None, rng: np.random.Generator) -> int:
    """An index sampled from ``softmax(logits / temperature)``, restricted to the ``top_k`` largest."""
    if temperature < 1e-6 or top_k == 1:
        return int(logits.argmax())
    if top_k is not None and top_k < len(logits):
        top_ids = np.argpartition(logits, -top_k)[-top_k:]
        return int(top_ids[sample_token(logits[top_ids], temperature, None, rng)])
    scaled = (logits - logits.max()) / min(temperature, 1e30)  # the divisor must fit in float32
    cumulative_weights = np.exp(scaled, out=scaled).cumsum(dtype=np.float64)
    return int(cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1], side="right"))
