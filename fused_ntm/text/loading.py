"""Reads text files and splits them into stories."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fused_ntm.text.tokens import normalize_text

MAX_BYTES = 100_000_000  # of all files together

_GUTENBERG_START = re.compile(r"^\*\*\* ?START OF TH(?:E|IS) PROJECT GUTENBERG[^*]{0,300}\*+", re.I | re.M)
_GUTENBERG_END = re.compile(r"^(?:\*\*\* ?)?END OF (?:THE |THIS )?PROJECT GUTENBERG", re.I | re.M)
_GUTENBERG_CREDIT = re.compile(r"\A\s*(?:Produced|E-?text prepared) by (?:.+\n)+")


def read_files(files: Sequence[str | os.PathLike[str]], encoding: str) -> Iterator[str]:
    """The normalized text of each file. Sizes are checked before anything is read."""
    paths = list(map(Path, files))
    if not paths:
        raise ValueError("files must contain at least one path, got none")
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        if path.is_dir():
            raise ValueError(f"{path} is a directory, not a text file")
    total_bytes = 0
    for path in paths:
        total_bytes = _check_total_size(path, total_bytes + path.stat().st_size)
    total_bytes = 0
    for path in paths:
        data = bytearray()
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):  # a pipe has no size until it is read
                total_bytes = _check_total_size(path, total_bytes + len(block))
                data += block
        text = strip_license(normalize_text(_decode_text(path, data, encoding)))
        if not text.strip():
            raise ValueError(f"{path} is empty: it contains no text to train on")
        yield text


def _check_total_size(path: Path, total_bytes: int) -> int:
    if total_bytes > MAX_BYTES:
        raise ValueError(f"{path} exceeds the limit of {MAX_BYTES / 1e6:g} MB for all files together")
    return total_bytes


def _decode_text(path: Path, data: bytearray, encoding: str) -> str:
    hint = "save it as UTF-8, or name its encoding with --encoding"
    try:
        # Unlike `bytes.decode`, a text stream rejects UTF-16 and UTF-32 without a byte-order mark.
        text = io.TextIOWrapper(io.BytesIO(data), encoding, newline="").read()
    except LookupError:
        raise ValueError(f"--encoding must name a text encoding, got {encoding!r}") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}): {hint}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not {encoding} text (it contains NUL characters): {hint}")
    return text


def strip_license(text: str) -> str:
    """The text between Project Gutenberg's start and end lines, for each book in ``text``."""
    preamble, *books = _GUTENBERG_START.split(text)
    bodies = [_GUTENBERG_END.split(_GUTENBERG_CREDIT.sub("", book), 1)[0].strip() for book in books]
    return "\n\n\n\n\n".join(bodies) if books else _GUTENBERG_END.split(preamble, 1)[0]


def split_stories(text: str, gap: int | None = None) -> list[str]:
    """Split normalized text at runs of ``gap`` or more blank lines: by default 3, or 2 if it has no such run.

    A ``gap`` of 0 disables splitting.
    """
    text = text.strip()
    if gap is None:
        gap = 3 if "\n\n\n\n" in text else 2
    return re.split(rf"\n{{{gap + 1},}}", text) if 0 < gap < len(text) else [text]
