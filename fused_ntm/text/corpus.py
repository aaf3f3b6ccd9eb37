"""Converts text files to two streams of token ids: training and held-out."""

import hashlib
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from fused_ntm.text.loading import read_files, split_stories
from fused_ntm.text.tokens import END, UNITS, UNKNOWN, is_word, split_tokens
from fused_ntm.text.vocabulary import END_ID, SPECIAL_TOKENS, UNKNOWN_ID, Vocabulary, fold_case
from fused_ntm.training.validation import check_choice, check_integer

MIN_TOKENS = 100
_HELD_OUT_FRACTION_RANGE = (0.02, 0.25)  # of all tokens, in which every tenth story is representative

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Reading:
    """Tokenizer and vocabulary options."""

    tokens: str = "words"
    keep_case: bool = False
    story_gap: int | None = None  # see `loading.split_stories`
    min_count: int = 2  # tokens with fewer occurrences in the training stream become unknown
    max_vocabulary: int = 20_000
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        check_choice("tokens", self.tokens, UNITS)
        check_integer("min_count", self.min_count, 1)
        check_integer("max_vocabulary", self.max_vocabulary, len(SPECIAL_TOKENS) + 1)
        if self.story_gap is not None:
            check_integer("story_gap", self.story_gap, 0)


@dataclass(frozen=True)
class Corpus:
    """Each stream is int32 ids, with `END_ID` after every story."""

    vocabulary: Vocabulary
    training: Tensor
    held_out: Tensor
    story_count: int
    distinct_token_count: int  # including the end token, before rare tokens are dropped

    def __len__(self) -> int:
        return len(self.training) + len(self.held_out)

    def compute_digest(self) -> str:
        """A hash of the vocabulary and both streams, independent of how the files were saved."""
        digest = hashlib.sha256("\0".join(self.vocabulary.tokens).encode())
        for stream in (self.training, self.held_out):
            digest.update(stream.numpy().astype("<i4", copy=False).data)
        return digest.hexdigest()


def read_corpus(files: File | Sequence[File], reading: Reading | None = None) -> Corpus:
    """Tokenize the files, hold out every tenth story or else each file's tail, and drop rare tokens."""
    files = [files] if isinstance(files, (str, os.PathLike)) else list(files)
    reading = reading or Reading()
    file_names = ", ".join(map(str, files))
    raw_tokens, ids, file_ends = _index_tokens(files, reading)
    story_count = int(np.count_nonzero(ids == END_ID))
    if (token_count := len(ids) - story_count) < MIN_TOKENS:
        raise ValueError(
            f"too little text in {file_names}: {token_count} tokens, and training needs {MIN_TOKENS}"
        )
    token_indices: dict[str, int] = defaultdict(count().__next__)
    folded_indices = np.array(
        [token_indices[fold_case(token, reading.keep_case)] for token in raw_tokens], np.int32
    )
    training, held_out = _split_held_out(folded_indices[ids], file_ends)

    counts = torch.bincount(torch.from_numpy(training), minlength=len(token_indices)).numpy()
    counts[: len(SPECIAL_TOKENS)] = 0
    frequent_indices = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= reading.min_count)]
    if not len(frequent_indices):
        raise ValueError(f"no token occurs {reading.min_count} times in {file_names}: lower --min-count")
    kept_indices = [
        END_ID,
        UNKNOWN_ID,
        *frequent_indices[: reading.max_vocabulary - len(SPECIAL_TOKENS)].tolist(),
    ]
    vocabulary_ids = np.full(len(token_indices), UNKNOWN_ID, np.int32)
    vocabulary_ids[kept_indices] = np.arange(len(kept_indices))

    distinct_tokens = list(token_indices)
    tokens = [distinct_tokens[index] for index in kept_indices]
    has_folded_words = reading.tokens == "words" and not reading.keep_case
    common_spellings = _find_common_spellings(raw_tokens, ids) if has_folded_words else {}
    spellings = {
        token: common_spellings[token] for token in tokens if common_spellings.get(token, token) != token
    }
    vocabulary = Vocabulary(reading.tokens, reading.keep_case, tokens, spellings)
    streams = torch.from_numpy(vocabulary_ids[training]), torch.from_numpy(vocabulary_ids[held_out])
    return Corpus(vocabulary, *streams, story_count, len(distinct_tokens) - 1)


def _index_tokens(files: Sequence[File], reading: Reading) -> tuple[list[str], np.ndarray, list[int]]:
    """The distinct tokens before case folding, the text as indices into them, and each file's end offset."""
    token_indices = defaultdict(count(len(SPECIAL_TOKENS)).__next__, {END: END_ID, UNKNOWN: UNKNOWN_ID})
    ids, file_ends = array("i"), []
    for text in read_files(files, reading.encoding):
        for story in split_stories(text, reading.story_gap):
            ids.extend(map(token_indices.__getitem__, split_tokens(story, reading.tokens)))
            ids.append(END_ID)
        file_ends.append(len(ids))
    return list(token_indices), np.frombuffer(ids, np.int32), file_ends


def _split_held_out(ids: np.ndarray, file_ends: list[int]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.diff(np.flatnonzero(ids == END_ID), prepend=-1)
    is_held_out = np.repeat(np.arange(len(lengths)) % 10 == 9, lengths)
    if _HELD_OUT_FRACTION_RANGE[0] <= np.count_nonzero(is_held_out) / len(ids) <= _HELD_OUT_FRACTION_RANGE[1]:
        return ids[~is_held_out], ids[is_held_out]
    heads, tails = [], []
    for file in np.split(ids, file_ends[:-1]):
        split_index = min(len(file) * 9 // 10, len(file) - 2)
        split_index -= file[split_index] == END_ID  # the tail must not start with an empty story
        heads.append(file[:split_index])
        if split_index and file[split_index - 1] != END_ID:
            heads.append(file[-1:])
        tails.append(file[split_index:])
    return np.concatenate(heads), np.concatenate(tails)


def _find_common_spellings(raw_tokens: list[str], ids: np.ndarray) -> dict[str, str]:
    """Each word's most frequent form after a comma or a lowercase word, that is, inside a sentence."""
    is_mid_sentence = np.array([token == "," or (is_word(token) and token.islower()) for token in raw_tokens])
    counts = torch.bincount(torch.from_numpy(ids[1:][is_mid_sentence[ids[:-1]]])).numpy()
    ascending_indices = np.argsort(counts, kind="stable")
    pronouns = {token.lower(): token.capitalize() for token in raw_tokens if token.partition("'")[0] == "I"}
    return pronouns | {
        fold_case(raw_tokens[index], False): raw_tokens[index] for index in ascending_indices if counts[index]
    }
