"""A model's vocabulary: the mapping between tokens and ids."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from fused_ntm.text.tokens import END, UNKNOWN, normalize_text, split_tokens

END_ID, UNKNOWN_ID = 0, 1
SPECIAL_TOKENS = (END, UNKNOWN)  # in the order of their ids


def fold_case(token: str, keep_case: bool) -> str:
    # Lowercasing "İ" leaves a combining dot that a typed "i" does not have.
    return token if keep_case else token.replace("İ", "i").lower()


@dataclass(frozen=True)
class Vocabulary:
    """``tokens`` are in the order of their ids: `SPECIAL_TOKENS`, then the others by descending frequency."""

    unit: str
    keep_case: bool
    tokens: list[str]
    spellings: dict[str, str]  # a case-folded word's usual mid-sentence form, if different

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    def split_text(self, text: str) -> list[str]:
        """The tokens of ``text``, without case folding."""
        return list(split_tokens(normalize_text(text), self.unit))

    def encode_tokens(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(fold_case(token, self.keep_case), UNKNOWN_ID) for token in tokens]

    def unknown(self, text: str) -> list[str]:
        """The tokens of ``text`` that are not in the vocabulary, without duplicates."""
        tokens = list(dict.fromkeys(self.split_text(text)))
        return [token for token, index in zip(tokens, self.encode_tokens(tokens)) if index == UNKNOWN_ID]
