"""Trains on text files into a run directory, and loads such a directory."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch

from fused_ntm.text import models
from fused_ntm.text.corpus import Corpus, File, Reading, read_corpus
from fused_ntm.text.decoding import Decoder, make_decoder
from fused_ntm.text.generation import Draft, Suggestion
from fused_ntm.text.jobs import make_job
from fused_ntm.text.recipe import DEFAULT_EPOCHS, Recipe
from fused_ntm.text.vocabulary import Vocabulary
from fused_ntm.training import (
    RandomStream,
    Record,
    RunDirectory,
    RunError,
    choose_device,
    open_run,
    report_parse_errors,
    use_seed,
)
from fused_ntm.training.validation import check_integer

RUN_TYPE = "text"
_LOGGER = logging.getLogger(__name__)
_METRIC_NAMES = ("perplexity", "bits_per_character")


@dataclass(frozen=True)
class Run:
    """A run's best model, or its latest while no epoch is complete."""

    folder: RunDirectory
    recipe: Recipe
    vocabulary: Vocabulary
    model: models.LanguageModel
    summary: dict[str, Any]  # the best held-out metrics, their epoch, and the corpus statistics

    @cached_property
    def _decoder(self) -> Decoder:
        return make_decoder(self.model)

    def draft(self, prompt: str = "") -> Draft:
        return Draft(self._decoder, self.vocabulary).type(prompt)

    def generate(self, prompt: str = "", **options: Any) -> str:
        """A story that begins with ``prompt``. See `Draft.generate` for the options."""
        return str(self.draft(prompt).generate(**options))

    def suggest(self, prompt: str = "", top: int = 10) -> list[Suggestion]:
        return self.draft(prompt).suggest(top)


def train(
    files: File | Sequence[File],
    *,
    out: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
    progress: Callable[[Record, int], None] | None = None,
    **options: Any,
) -> Run:
    """Train until the held-out perplexity stops improving, or for ``epochs``.

    Args:
        files: one or more plain text files
        out: the run directory; by default runs/text, then runs/text-2, and so on
        epochs: the maximum; by default that of the preset or of the resumed run
        resume: continue the run in ``out``, or else the latest one
        device: by default a GPU if there is one
        progress: called as ``progress(record, epochs)`` with each record of the metrics log
        options: fields of `Reading` and `Recipe`. None selects the value of the preset or the resumed run.
    """
    options = {name: value for name, value in options.items() if value is not None}
    reading, recipe = _parse_options(options)
    if epochs is not None:
        check_integer("epochs", epochs, 1)
    corpus = None if resume else read_corpus(files, reading)  # an invalid file creates no directory
    with open_run(RUN_TYPE, kind=RUN_TYPE, out=out, resume=resume, device=device) as session:
        directory, context, stored_settings = session.directory, session.context, session.stored_settings
        if stored_settings:
            session.check_settings_match(**options | {"encoding": None})  # files may be re-encoded
            with report_parse_errors(directory.settings_file):
                reading, recipe = _parse_options(
                    {name: stored_settings[name] for name in _OPTION_CLASSES} | options
                )
        corpus = corpus or read_corpus(files, reading)
        settings = _make_settings(reading, recipe, corpus)
        if stored_settings and stored_settings.get("digest") != settings["digest"]:
            raise RunError(
                f"the run in {directory.path} was trained on other text than these files "
                f"(encoding {reading.encoding})"
            )
        context.check_batch_size(recipe.batch_size)
        if context.is_main_process:
            _LOGGER.info(_describe_corpus(corpus))
        with use_seed(recipe.seed, RandomStream.INITIALIZATION):
            model = models.build_model(recipe, corpus.vocabulary, corpus.training).to(context.device)
        max_epochs = epochs or session.stored_budget or DEFAULT_EPOCHS[recipe.preset]
        session.train(
            model,
            make_job(model, corpus, recipe, max_epochs),
            recipe.optimizer,
            seed=recipe.seed,
            settings=settings,
            budget=max_epochs,
            progress=(lambda record: progress(record, max_epochs)) if progress else None,
        )
        checkpoint, records = context.run_on_main_process(lambda: _read_run(directory))
        return _make_run(directory, checkpoint, records, context.device)


def load(path: str | os.PathLike[str], *, device: str | torch.device | None = None) -> Run:
    """Load the run in ``path``, which may still be training. The training files are not needed."""
    directory = RunDirectory(path)
    return _make_run(directory, *_read_run(directory), choose_device(device))


_OPTION_CLASSES = {field.name: owner for owner in (Reading, Recipe) for field in fields(owner)}


def _parse_options(options: Mapping[str, Any]) -> tuple[Reading, Recipe]:
    if unknown := options.keys() - _OPTION_CLASSES:
        raise TypeError(f"{min(unknown)!r} is not an option; valid options are {', '.join(_OPTION_CLASSES)}")
    reading_options, recipe_options = (
        {name: value for name, value in options.items() if _OPTION_CLASSES[name] is owner}
        for owner in (Reading, Recipe)
    )
    reading = Reading(**reading_options)
    return reading, replace(
        Recipe.from_preset(options.get("preset", "default"), reading.tokens), **recipe_options
    )


def _make_settings(reading: Reading, recipe: Recipe, corpus: Corpus) -> dict[str, Any]:
    counts = {
        "tokens": len(corpus),
        "held_out_tokens": len(corpus.held_out),
        "stories": corpus.story_count,
        "vocabulary": len(corpus.vocabulary),
        "distinct_tokens": corpus.distinct_token_count,
    }
    corpus_settings = {
        "counts": counts,
        "digest": corpus.compute_digest(),
        "vocabulary": asdict(corpus.vocabulary),
    }
    return asdict(reading) | asdict(recipe) | corpus_settings


def _describe_corpus(corpus: Corpus) -> str:
    noun = "story" if corpus.story_count == 1 else "stories"
    return (
        f"{len(corpus):,} tokens in {corpus.story_count:,} {noun}, "
        f"{len(corpus.held_out):,} held out. {corpus.distinct_token_count:,} are distinct; "
        f"the model's vocabulary is {len(corpus.vocabulary):,}."
    )


def _read_run(directory: RunDirectory) -> tuple[dict[str, Any], list[Record]]:
    directory.read_metadata(RUN_TYPE)
    checkpoint = directory.read_checkpoint()
    return checkpoint, directory.read_history(checkpoint)


def _make_run(
    directory: RunDirectory, checkpoint: Mapping[str, Any], records: list[Record], device: torch.device
) -> Run:
    with report_parse_errors(directory.checkpoint_file):
        settings = checkpoint["settings"]
        _, recipe = _parse_options({name: settings[name] for name in _OPTION_CLASSES})
        vocabulary = Vocabulary(**settings["vocabulary"])
        with use_seed(0, RandomStream.INITIALIZATION):  # preserves the caller's RNG state
            model = models.build_model(recipe, vocabulary)
        model.load_state_dict(checkpoint["best"] or checkpoint["model"])
    evaluations = [record for record in records if "perplexity" in record]
    best = min(evaluations, key=lambda record: record["perplexity"], default={"epoch": 0})
    epoch_count = round(evaluations[-1]["epoch"]) if evaluations else 0
    summary = {name: best[name] for name in _METRIC_NAMES if name in best}
    summary |= {"best_epoch": round(best["epoch"]), "epochs": epoch_count, **settings["counts"]}
    return Run(directory, recipe, vocabulary, models.get_inference_model(model).to(device).eval(), summary)
