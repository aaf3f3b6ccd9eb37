"""The two language models. The first input of every story is `END_ID`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fused_ntm.text.layers import LazyLogits, make_recurrent_layer
from fused_ntm.text.recipe import Recipe
from fused_ntm.text.vocabulary import END_ID, Vocabulary

INPUT_SCALE = 3.0  # tied embeddings have the magnitude of output weights, which is too small for inputs
CACHE_DECAY = 0.998  # of the unigram cache, per token
GATE_SCALE = 0.3  # lowers the gate's effective learning rate, at which it would otherwise oscillate
_MIN_CACHED_SURPRISAL = 4.0  # in nats; more frequent words have a cache weight of 0
_CACHE_SCALE = 0.6


class StreamModel(nn.Module):
    """Predicts after every token, with tied input and output embeddings.

    Stories repeat their rare words, which a small recurrent state recalls poorly. An exponentially decaying
    unigram cache of the story's words is therefore added to the logits, scaled by a learned gate.
    """

    loudness: Tensor  # [V], each token's cache weight; the name is a `state_dict` key

    def __init__(self, recipe: Recipe, vocabulary: Vocabulary) -> None:
        super().__init__()
        vocabulary_size, embedding_size = len(vocabulary), recipe.embedding_size
        self.dropout = recipe.dropout
        self.embedding = nn.Parameter(torch.empty(vocabulary_size, embedding_size).uniform_(-0.1, 0.1))
        self.recurrent, output_size = make_recurrent_layer(recipe)
        self.projection = None if output_size == embedding_size else nn.Linear(output_size, embedding_size)
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.gate = nn.Parameter(torch.zeros(embedding_size)) if vocabulary.unit == "words" else None
        self.register_buffer("loudness", torch.zeros(vocabulary_size))

    @torch.no_grad()
    def initialize_from_unigrams(self, stream: Tensor) -> None:
        """Set the output bias and the cache weights from the token frequencies in ``stream``."""
        counts = torch.bincount(stream, minlength=len(self.bias)) + 1
        self.bias.copy_((counts / counts.sum()).log())
        if self.gate is not None:
            self.loudness.copy_(_CACHE_SCALE * (-self.bias - _MIN_CACHED_SURPRISAL).clamp_min(0))
            self.loudness[END_ID] = 0

    def forward(self, tokens: Tensor, targets: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The losses [T, B] of ``targets`` [T, B], which follow ``tokens`` [T, B], and the final state."""
        logits, state = self.predict_next_tokens(tokens, state)
        return logits.compute_losses(targets.flatten()).view(targets.shape), state

    def predict_next_tokens(self, tokens: Tensor, state: Any = None) -> tuple[LazyLogits, Any]:
        """The logits [T·B, V] after ``tokens`` [T, B], and the final (recurrent state, unigram cache)."""
        recurrent_state, initial_cache = state or (None, None)
        reset = tokens == END_ID
        inputs = nn.functional.embedding(tokens, self.embedding) * INPUT_SCALE
        if self.training:
            word_mask = self._sample_dropout_mask(self.dropout / 5, len(self.bias), 1)[tokens]
            inputs = inputs * self._sample_dropout_mask(self.dropout, *inputs.shape[1:]) * word_mask
        features, recurrent_state = self.recurrent(inputs, recurrent_state, reset=reset)
        if self.training:
            features = features * self._sample_dropout_mask(self.dropout, *features.shape[1:])
        features = features.flatten(0, 1)
        if self.projection is not None:
            features = self.projection(features)
        if self.gate is None:
            return LazyLogits(features, self.embedding, self.bias), (recurrent_state, self.bias.new_empty(0))
        caches = self._compute_unigram_caches(tokens, reset, initial_cache)
        gate = 1 + GATE_SCALE * (features @ self.gate).unsqueeze(1)
        logits = LazyLogits(features, self.embedding, self.bias, gate, caches.flatten(0, 1))
        return logits, (recurrent_state, caches[-1].clone())

    def _sample_dropout_mask(self, probability: float, *shape: int) -> Tensor:
        """Variational dropout: the mask has no time axis, so all time steps share it."""
        return torch.rand(shape, device=self.bias.device).ge_(probability).div_(1 - probability)

    def _compute_unigram_caches(self, tokens: Tensor, reset: Tensor, initial_cache: Tensor | None) -> Tensor:
        """The cache [T, B, V] after each time step, starting from ``initial_cache`` [B, V]."""
        caches = self.bias.new_empty((*tokens.shape, len(self.bias)))
        cache = torch.zeros_like(caches[0]) if initial_cache is None else initial_cache
        decays, indices = CACHE_DECAY * ~reset.unsqueeze(2), tokens.unsqueeze(2)
        for out, decay, index, cache_weight in zip(caches, decays, indices, self.loudness[indices]):
            cache = torch.mul(cache, decay, out=out).scatter_(1, index, cache_weight)
        return caches


class WindowModel(nn.Module):
    """The classic preset's model: predicts one token from a window of tokens and a zero initial state."""

    def __init__(self, recipe: Recipe, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.window = recipe.window
        self.embedding = nn.Embedding(len(vocabulary), recipe.embedding_size)
        self.recurrent, output_size = make_recurrent_layer(recipe)
        self.dropout = nn.Dropout(recipe.dropout)
        self.output = nn.Linear(output_size, len(vocabulary))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss [B] of the last token of ``windows`` [T + 1, B]."""
        return self.predict_next_tokens(windows[:-1]).compute_losses(windows[-1])

    def predict_next_tokens(self, windows: Tensor) -> LazyLogits:
        """The logits [B, V] after ``windows`` [T, B]."""
        features = self.recurrent(self.embedding(windows))[0][-1]
        return LazyLogits(self.dropout(features), self.output.weight, self.output.bias)


LanguageModel = StreamModel | WindowModel


class Averaged(nn.Module):
    """A model in training, and a moving average of its weights, which has a lower held-out loss."""

    def __init__(self, model: StreamModel) -> None:
        super().__init__()
        self.current = model
        self.average = copy.deepcopy(model).requires_grad_(False)

    def forward(self, tokens: Tensor, targets: Tensor, state: Any) -> tuple[Tensor, Any]:
        return self.current(tokens, targets, state)

    @torch.no_grad()
    def update_average(self, step_count: int) -> None:
        """The average spans about the last ``step_count / 9`` steps, and at most 300."""
        weight = max(9 / (8 + step_count), 1 / 300)
        for average, current in zip(self.average.parameters(), self.current.parameters()):
            average.lerp_(current, weight)


def build_model(
    recipe: Recipe, vocabulary: Vocabulary, stream: Tensor | None = None
) -> Averaged | WindowModel:
    """The module that a run trains and stores. Omit the training ``stream`` only to load a `state_dict`."""
    if recipe.preset == "classic":
        return WindowModel(recipe, vocabulary)
    model = StreamModel(recipe, vocabulary)
    if stream is not None:
        model.initialize_from_unigrams(stream)
    return Averaged(model)


def get_inference_model(trained: Averaged | WindowModel) -> LanguageModel:
    return trained.average if isinstance(trained, Averaged) else trained
