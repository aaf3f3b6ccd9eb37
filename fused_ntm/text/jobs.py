"""The training loop's jobs: batches sliced from the token stream on demand, and held-out evaluation."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.nn.utils.rnn import pad_sequence

from fused_ntm.text.corpus import Corpus
from fused_ntm.text.models import Averaged, LanguageModel, WindowModel, get_inference_model
from fused_ntm.text.recipe import Recipe
from fused_ntm.text.vocabulary import END_ID
from fused_ntm.training import Curves, DistributedContext, Job, RandomStream, Record, Review, use_seed

MIN_EPOCH_STEPS = 8  # an epoch of a very short text passes over it more than once
_MAX_REVIEW_INTERVAL = 100
_EVALUATION_CHUNK_SIZE = 512  # held-out tokens per forward pass, which bounds memory use


def find_story_ends(stream: Tensor) -> Tensor:
    """The index after each story's end token."""
    return torch.nonzero(stream == END_ID).flatten() + 1


def _insert_markers(stream: Tensor, window: int) -> Tensor:
    """The classic preset's stream: ``window`` markers before each story, and one after the last."""
    ends = find_story_ends(stream)
    padding = stream.new_full((window - 1,), END_ID)
    parts = [part for story in stream.tensor_split(ends[:-1]) for part in (padding, story)]
    return torch.cat([stream[-1:], *parts])


@torch.no_grad()
def compute_mean_loss(model: LanguageModel, stream: Tensor) -> float:
    """The mean loss in nats over the tokens and end tokens of ``stream``, each story from its start."""
    device = next(model.parameters()).device
    total_loss = torch.zeros((), dtype=torch.float64, device=device)
    if isinstance(model, WindowModel):
        windows = _insert_markers(stream, model.window).to(device).unfold(0, model.window + 1, 1)
        for batch in windows.split(_EVALUATION_CHUNK_SIZE):
            batch = batch[(batch[:, -2:] != END_ID).any(1)].long().T  # skips a marker after a marker
            total_loss += model(batch).sum() if batch.numel() else 0
        return float(total_loss) / len(stream)
    # Each sequence consists of whole stories. A small batch keeps their lengths similar.
    ends = find_story_ends(stream)
    batch_size = min(max(len(ends) // 8, 1), 16)
    split_indices = ends[torch.searchsorted(ends, torch.arange(1, batch_size) * len(stream) // batch_size)]
    inputs = pad_sequence(list(stream.roll(1).tensor_split(split_indices)), padding_value=END_ID).to(device)
    targets = pad_sequence(list(stream.tensor_split(split_indices)), padding_value=-1).to(device)
    state = None
    for tokens, chunk_targets in zip(
        inputs.split(_EVALUATION_CHUNK_SIZE // batch_size),
        targets.split(_EVALUATION_CHUNK_SIZE // batch_size),
    ):
        losses, state = model(tokens.long(), chunk_targets.long().clamp_min(0), state)
        total_loss += losses.where(chunk_targets >= 0, 0).sum()
    return float(total_loss) / len(stream)


class TextJob(Job):
    """Epochs of ``steps_per_epoch`` steps, each followed by a held-out evaluation."""

    steps_per_epoch: int

    def __init__(
        self, model: Any, corpus: Corpus, recipe: Recipe, epochs: int, steps_per_pass: float
    ) -> None:
        self.model, self.corpus, self.recipe = model, corpus, recipe
        self.steps_per_epoch = max(math.ceil(steps_per_pass), MIN_EPOCH_STEPS)
        self.steps = epochs * self.steps_per_epoch
        self.review_interval = min(self.steps_per_epoch, _MAX_REVIEW_INTERVAL)
        self.metric_name = "bits_per_character" if corpus.vocabulary.unit == "chars" else "perplexity"
        label = f"{recipe.cell}, {recipe.preset}, seed {recipe.seed}"
        curves = f"training_{self.metric_name}", self.metric_name
        self.curves = Curves("epoch", curves, self.metric_name.replace("_", " "), label)
        self._cached_shuffle: tuple[int, Tensor] | None = None

    @abstractmethod
    def _shuffle_epoch(self) -> Tensor:
        """The shuffled stream or permutation from which one epoch's batches are sliced."""

    def _get_epoch_shuffle(self, step: int) -> Tensor:
        epoch = step // self.steps_per_epoch
        if self._cached_shuffle is None or self._cached_shuffle[0] != epoch:
            with use_seed(self.recipe.seed, RandomStream.SHUFFLE) as seek:
                seek(epoch)
                self._cached_shuffle = epoch, self._shuffle_epoch()
        return self._cached_shuffle[1]

    def _compute_metrics(self, prefix: str, nats: float) -> Record:
        nats = min(700, nats)  # keeps a diverged model's metrics finite, also for a NaN loss
        metrics = {"perplexity": math.exp(nats), "bits_per_character": nats / math.log(2)}
        return {prefix + name: metrics[name] for name in ("perplexity", self.metric_name)}

    def review(self, model: nn.Module, step: int, loss: float, history: Sequence[Record]) -> Review:
        fields = {"epoch": step / self.steps_per_epoch, **self._compute_metrics("training_", loss)}
        if step % self.steps_per_epoch:
            return Review(fields)
        fields |= self._compute_metrics(
            "", compute_mean_loss(get_inference_model(self.model), self.corpus.held_out)
        )
        evaluations = [record for record in (*history, {"step": step, **fields}) if "perplexity" in record]
        best_step = min(evaluations, key=lambda record: record["perplexity"])["step"]
        epochs_since_best = (step - best_step) // self.steps_per_epoch
        return Review(fields, best=epochs_since_best == 0, done=epochs_since_best >= self.recipe.patience)

    def recover_history(self, checkpoint: Mapping[str, Any], history: list[Record]) -> list[Record]:
        """Evaluate the best weights again, and record the result for the latest epoch that has no record."""
        epoch_ends = range(self.steps_per_epoch, checkpoint["position"]["step"] + 1, self.steps_per_epoch)
        perplexities = {record["step"]: record["perplexity"] for record in history if "perplexity" in record}
        if not (missing_steps := [step for step in epoch_ends if step not in perplexities]):
            return history
        model = copy.deepcopy(self.model).eval()
        model.load_state_dict(checkpoint["best"])
        fields = self._compute_metrics(
            "", compute_mean_loss(get_inference_model(model), self.corpus.held_out)
        )
        if any(
            math.isclose(perplexity, fields["perplexity"], rel_tol=1e-5)
            for perplexity in perplexities.values()
        ):
            return history
        step = missing_steps[-1]
        records = {record["step"]: record for record in history}
        epoch = step / self.steps_per_epoch
        records[step] = {"step": step, "skipped": 0, "seconds": 0, "epoch": epoch, **fields}
        return [records[step] for step in sorted(records)]


class StreamJob(TextJob):
    """Truncated backpropagation through time: each batch continues the previous one's sequences and state."""

    model: Averaged

    def __init__(self, model: Averaged, corpus: Corpus, recipe: Recipe, epochs: int) -> None:
        token_count = len(corpus.training)
        super().__init__(model, corpus, recipe, epochs, token_count / (recipe.batch_size * recipe.window))
        sequence_starts = torch.arange(recipe.batch_size) * token_count // recipe.batch_size
        self._first_batch_indices = sequence_starts + torch.arange(recipe.window + 1).unsqueeze(1)
        self._state: Any = None

    def _shuffle_epoch(self) -> Tensor:
        stream = self.corpus.training
        stories = stream.tensor_split(find_story_ends(stream)[:-1])
        shuffled = torch.cat([stories[index] for index in torch.randperm(len(stories)).tolist()])
        return shuffled.roll(int(torch.randint(len(stream), ())))  # so that a single story's windows vary too

    def batch(self, step: int) -> tuple[int, Tensor]:
        stream = self._get_epoch_shuffle(step)
        offset = step % self.steps_per_epoch * self.recipe.window
        return step, stream[(self._first_batch_indices + offset) % len(stream)].long()

    def loss(self, model: nn.Module, batch: tuple[int, Tensor], team: DistributedContext) -> Tensor:
        step, tokens = batch[0], team.share(batch[1], 1).to(team.device)
        if step:
            self.model.update_average(step)
        # The first epoch cannot overfit, so dropout ramps up over the second and third.
        self.model.current.dropout = self.recipe.dropout * min(max(step / self.steps_per_epoch - 1, 0) / 2, 1)
        if step % self.review_interval == 0 or step % self.steps_per_epoch == 0:
            self._state = None  # a run resumes only at these steps, so checkpoints omit the state
        losses, state = model(tokens[:-1], tokens[1:], self._state)
        self._state = map_aggregate(state, methodcaller("detach"))
        return losses.mean()


class WindowJob(TextJob):
    """Every window of the text predicts the one token after it."""

    def __init__(self, model: WindowModel, corpus: Corpus, recipe: Recipe, epochs: int) -> None:
        stream = _insert_markers(corpus.training, recipe.window)
        self.windows = stream.unfold(0, recipe.window + 1, 1)  # a view
        super().__init__(model, corpus, recipe, epochs, len(self.windows) / recipe.batch_size)

    def _shuffle_epoch(self) -> Tensor:
        return torch.randperm(len(self.windows), dtype=torch.int32)

    def batch(self, step: int) -> Tensor:
        indices = torch.arange(self.recipe.batch_size) + step % self.steps_per_epoch * self.recipe.batch_size
        return self.windows[self._get_epoch_shuffle(step)[indices % len(self.windows)]].long().T

    def loss(self, model: nn.Module, batch: Tensor, team: DistributedContext) -> Tensor:
        return model(team.share(batch, 1).to(team.device)).mean()


def make_job(model: Averaged | WindowModel, corpus: Corpus, recipe: Recipe, epochs: int) -> TextJob:
    if isinstance(model, WindowModel):
        return WindowJob(model, corpus, recipe, epochs)
    return StreamJob(model, corpus, recipe, epochs)
