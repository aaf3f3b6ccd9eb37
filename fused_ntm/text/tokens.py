"""Text normalization and tokenization."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import chain

# No input produces these, because "<" is a separate token.
END, UNKNOWN, PARAGRAPH = "<end>", "<unknown>", "<paragraph>"
UNITS = ("words", "chars")

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words, so each character is a token.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U000323af"
)
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of Persian, of Indic scripts and of emoji
# ANSI color and key sequences. Removing only the ESC character would leave "[31m" or "[3~" behind.
_ANSI_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[@-~]|[O(][A-Z])")
_ASCII_REPLACEMENTS = str.maketrans(
    dict.fromkeys("‘’‚‛", "'")
    | dict.fromkeys("“”„‟", '"')
    | dict.fromkeys("\u2010\u2011", "-")
    | {ligature: unicodedata.normalize("NFKC", ligature) for ligature in "ﬀﬁﬂﬃﬄﬅﬆ"}
)


class _TranslationTable(dict[int, str]):
    """A table for `str.translate` that computes its entries on demand."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        if character in "\n\r\x85\u2028\u2029":
            character = "\n"
        elif character.isspace() or character == "\u200b":
            character = " "
        elif unicodedata.category(character) in ("Cc", "Cf", "Cs") and character not in _JOINERS:
            character = ""
        self[code_point] = character
        return character


def remove_control_characters(text: str) -> str:
    """``text`` without control characters, and with space and line feed as the only whitespace."""
    text = _ANSI_ESCAPE.sub("", text)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")  # LF converted to CRLF twice or once
    return text.translate(_TranslationTable())


def normalize_text(text: str) -> str:
    """The canonical form of ``text``: NFC, with ASCII quotes, single spaces and LF line endings."""
    text = unicodedata.normalize("NFC", remove_control_characters(text).translate(_ASCII_REPLACEMENTS))
    text = re.sub("  +", " ", text).replace(" \n", "\n").replace("\n ", "\n")
    return re.sub(r"-(?<!\S-)(?!\S)", "–", text)  # a hyphen between spaces is a dash


def split_tokens(text: str, unit: str) -> Iterator[str]:
    """The tokens of normalized ``text``, without case folding. ``unit`` is one of `UNITS`."""
    text = re.sub("\n\n+", "\n\n", text)
    if unit == "chars":
        return iter(text)
    return (match[0] if match[0] != "\n\n" else PARAGRAPH for match in _compile_word_pattern().finditer(text))


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    # `\w` excludes combining marks, which would split Hindi or Arabic words at every vowel.
    code_points = chain(range(0x300, 0x20000), range(0xE0100, 0xE01F0))
    marks = "".join(mark for mark in map(chr, code_points) if unicodedata.category(mark)[0] == "M")
    skin_tones = "\U0001f3fb-\U0001f3ff"
    # The lookahead skips the large character class for Latin text.
    mark = f"(?:(?![\0-\u02ff])[{marks}{skin_tones}{_JOINERS}])"
    letter = rf"[^\W_{UNSPACED}]"
    word = rf"{letter}(?:{letter}+|{mark}|'(?={letter})|(?<=\d)[.,:](?=\d))*+"
    return re.compile(rf"{word}|\n\n|--+|\.\.+|\S(?:\u200d\S|{mark})*+")


def is_word(token: str) -> bool:
    return token[0].isalnum()
