"""Joins tokens into text, restoring spaces and capitalization."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence

from fused_ntm.text.tokens import PARAGRAPH, UNSPACED, is_word, remove_control_characters
from fused_ntm.text.vocabulary import Vocabulary

_SENTENCE_ENDS = (".", "!", "?", "։")
_SYMMETRIC_DELIMITERS = ('"', "'", "_", "*")  # the same character opens and closes
# Exceptions to the spacing that a character's Unicode category implies.
_OPENING, _CLOSING, _SPACED = "¿¡$£#<", ">°", "&§¶†‡•"
_JOINING = re.compile(rf"[-—―/\\@\u3001-\u303f\uff01-\uff65{UNSPACED}]")
_SPEECH_VERBS = frozenset(["said", "says", "asked", "cried", "replied", "answered", "exclaimed", "shouted"])


def _capitalize_word(word: str) -> str:
    return word[0].title() + word[1:]


class Detokenizer(ABC):
    """Accumulates generated tokens, which it formats, and user text, which it keeps verbatim."""

    def __init__(self) -> None:
        self.fragments: list[str] = []
        self.is_sentence_start = True

    def __str__(self) -> str:
        return remove_control_characters("".join(self.fragments)).strip()

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.fragments))

    def end_clause(self) -> None:  # noqa: B027
        """Called at the end of a clause, a paragraph or the story."""

    @abstractmethod
    def append_token(self, token: str, vocabulary: Vocabulary) -> None: ...

    @abstractmethod
    def append_text(self, text: str, tokens: Sequence[str]) -> None:
        """``text`` has no control characters. ``tokens`` is its non-empty tokenization."""


class WordDetokenizer(Detokenizer):
    def __init__(self) -> None:
        super().__init__()
        self.previous = PARAGRAPH
        self.omits_next_space = True
        self.open_delimiters: frozenset[str] = frozenset()
        self.follows_exclamation = False  # a quotation has just closed after ! or ?
        self.has_quotation = False  # in this sentence, so another one continues it without a capital
        self.follows_opening = False  # the last two fragments are a space and a generated opening delimiter

    def end_clause(self) -> None:
        """A trailing symmetric delimiter opens nothing, so it attaches to the previous word."""
        if self.follows_opening:
            self.fragments[-2] = ""
            self.open_delimiters -= {self.previous}
            self.follows_opening = self.omits_next_space = False

    def append_token(self, token: str, vocabulary: Vocabulary) -> None:
        if token in (PARAGRAPH, ",", ";", ":", *_SENTENCE_ENDS):
            self.end_clause()
        if token == PARAGRAPH:
            self.fragments.append("" if self.previous == PARAGRAPH else "\n\n")
            self._consume_token(token)
            return
        separator, is_capitalized = self._consume_token(token)
        word = vocabulary.spellings.get(token, token)
        self.fragments += [separator, _capitalize_word(word) if is_capitalized else word]
        self.follows_opening = bool(separator) and token in self.open_delimiters

    def append_text(self, text: str, tokens: Sequence[str]) -> None:
        starts_paragraph = tokens[0] == PARAGRAPH != self.previous
        (separator, is_capitalized), *_ = [self._consume_token(token) for token in tokens]
        text = text.strip()
        prefix = "\n\n" if starts_paragraph else separator
        suffix = "\n\n" if tokens[-1] == PARAGRAPH and text else ""
        self.fragments += [prefix, _capitalize_word(text) if is_capitalized else text, suffix]

    def _consume_token(self, token: str) -> tuple[str, bool]:
        """Update the state. Returns the separator before ``token``, and whether to capitalize ``token``."""
        previous, follows_exclamation = self.previous, self.follows_exclamation
        self.previous, self.follows_opening = token, False
        self.follows_exclamation = previous in ("!", "?") and token in self.open_delimiters
        if token == PARAGRAPH:
            self.omits_next_space = self.is_sentence_start = True
            self.open_delimiters, self.has_quotation = frozenset(), False
            return "", False
        attaches_left, attaches_right = self._resolve_attachment(token, previous)
        separator = "" if self.omits_next_space or attaches_left else " "
        self.omits_next_space = attaches_right
        if is_word(token):
            is_speech_tag = follows_exclamation and token in _SPEECH_VERBS  # "Oh!" said he
            is_capitalized = self.is_sentence_start and not is_speech_tag
            self.has_quotation &= not is_capitalized or '"' in self.open_delimiters
            self.is_sentence_start = False
            return separator, is_capitalized
        if token == '"' and attaches_right:
            self.is_sentence_start |= previous in (",", ":") and not self.has_quotation
            self.has_quotation = True
        elif token in _SENTENCE_ENDS or token in (",", ";"):
            self.is_sentence_start = token in _SENTENCE_ENDS
        return separator, False

    def _resolve_attachment(self, token: str, previous: str) -> tuple[bool, bool]:
        """Whether ``token`` attaches to its left and to its right neighbor. Updates ``open_delimiters``."""
        if token in _SYMMETRIC_DELIMITERS:
            is_closing = token in self.open_delimiters or (token == "'" and previous.endswith("s"))  # dogs'
            delimiters = self.open_delimiters
            self.open_delimiters = delimiters - {token} if is_closing else delimiters | {token}
            return is_closing, not is_closing
        if _JOINING.match(token):
            return True, True
        first, category = token[0], unicodedata.category(token[0])
        if first in _OPENING or category in ("Ps", "Pi"):
            return False, True
        return first in _CLOSING or (category in ("Pe", "Pf", "Po") and first not in _SPACED), False


class CharacterDetokenizer(Detokenizer):
    """A character model generates spaces itself, and capitals too if it was trained with ``keep_case``."""

    def __init__(self) -> None:
        super().__init__()
        self.previous = ""
        self.follows_sentence_end = False

    def append_token(self, token: str, vocabulary: Vocabulary) -> None:
        is_capitalized = self._consume_token(token) and not vocabulary.keep_case
        self.fragments.append(token.title() if is_capitalized else token)

    def append_text(self, text: str, tokens: Sequence[str]) -> None:
        is_capitalized, *_ = [self._consume_token(token) for token in tokens]
        self.fragments.append(_capitalize_word(text) if is_capitalized else text)

    def _consume_token(self, token: str) -> bool:
        """Update the state. Returns whether ``token`` starts a sentence."""
        previous, self.previous = self.previous, token
        if token.isalnum():
            is_sentence_start = self.is_sentence_start
            self.is_sentence_start = self.follows_sentence_end = False
            return is_sentence_start
        self.follows_sentence_end |= token in _SENTENCE_ENDS
        self.is_sentence_start |= (token.isspace() and self.follows_sentence_end) or token == previous == "\n"
        return False
