"""A language model on the fused layers: training on text files, generation and next-token suggestions."""

from fused_ntm.text.corpus import Corpus, Reading, read_corpus
from fused_ntm.text.generation import Draft, Suggestion
from fused_ntm.text.recipe import Recipe
from fused_ntm.text.runs import Run, load, train
from fused_ntm.text.vocabulary import Vocabulary

__all__ = [
    "Corpus",
    "Draft",
    "Reading",
    "Recipe",
    "Run",
    "Suggestion",
    "Vocabulary",
    "load",
    "read_corpus",
    "train",
]
