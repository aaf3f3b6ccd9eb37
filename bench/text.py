"""Benchmarks the text generator on Project Gutenberg's ebook 11339: python -m bench.text BOOK"""

import argparse
import copy
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import fused_ntm
from fused_ntm import text
from fused_ntm.text import layers, loading
from fused_ntm.text.generation import sample_token
from fused_ntm.text.models import INPUT_SCALE

FIRST_FABLE, FABLE_COUNT = "THE FOX AND THE GRAPES", 284
WINDOW = 20
CLASSIC_WINDOWS, CLASSIC_VOCABULARY = 50_416, 4_169
STORY_GAP = "\n" * 5


class TextBenchmark:
    def __init__(self, book, directory, clock):
        self.directory, self.clock = directory, clock
        stories = loading.split_stories(next(loading.read_files([book], "utf-8")))
        first = [story.startswith(FIRST_FABLE) for story in stories].index(True)
        self.fables = directory / "fables.txt"
        self.fables.write_text(
            STORY_GAP.join(stories[first : first + FABLE_COUNT]) + STORY_GAP, encoding="utf-8"
        )
        sample_file = directory / "sample.txt"
        sample_file.write_text(stories[first] * 9, encoding="utf-8")
        text.train(
            sample_file, out=directory / "warm-up", epochs=1, device="cpu"
        )  # loads or compiles the kernels

    def time_training(self, name, **options):
        """Each epoch's (perplexity, seconds since `text.train` was called), and the seconds of the call."""
        epochs, start = [], self.clock()

        def record_epoch(record, _):
            if "perplexity" in record:
                epochs.append((record["perplexity"], self.clock() - start))
                print(
                    f"  {name}, epoch {len(epochs)}: {epochs[-1][0]:.1f} at {epochs[-1][1]:.1f} s", flush=True
                )

        text.train(self.fables, out=self.directory / name, device="cpu", progress=record_epoch, **options)
        return epochs, self.clock() - start

    def report_counts(self):
        corpus = text.read_corpus(self.fables)
        windows = len(corpus) + (WINDOW - 1) * corpus.story_count - WINDOW
        print(f"{len(corpus):,} tokens in {corpus.story_count} fables; V = {len(corpus.vocabulary):,}")
        print(f"With {WINDOW} markers per fable: {windows:,} windows (classic: {CLASSIC_WINDOWS:,})")
        print(f"Distinct tokens: {corpus.distinct_token_count:,} (classic: {CLASSIC_VOCABULARY:,})")

    def report_default(self):
        epochs, seconds = self.time_training("default")
        print(f"Default: perplexity {min(epochs)[0]:.1f}, stopped after {seconds:.1f} s")
        print(f"Default: at most 50 after {_find_time_to_perplexity(epochs, 50):.1f} s")

    def report_classic(self):
        default_epochs, _ = self.time_training("default-3-epochs", epochs=3)
        with mock.patch.object(layers, "LSTM", torch.nn.LSTM), fused_ntm.use_backend("reference"):
            epochs, _ = self.time_training("classic", preset="classic", patience=2)
        best, seconds = min(epochs)
        default_seconds = _find_time_to_perplexity(default_epochs, best)
        print(f"Classic recipe on torch.nn.LSTM: perplexity {best:.1f} at best, after {seconds:.1f} s")
        print(
            f"The default reaches that after {default_seconds:.1f} s: {seconds / default_seconds:.1f}x sooner"
        )

    def report_generation(self):
        if not (self.directory / "default").exists():
            self.time_training("default", epochs=3)
        run = text.load(self.directory / "default", device="cpu")
        fused_layer = run.model.recurrent
        torch_layer = fused_ntm.revert(copy.deepcopy(fused_layer))
        methods = {
            "incremental": lambda: _generate_incrementally(run, 3000),
            "window on fused_ntm.LSTM": lambda: _generate_from_windows(run.model, fused_layer, 300),
            "window on torch.nn.LSTM": lambda: _generate_from_windows(run.model, torch_layer, 300),
        }
        token_seconds = {name: [] for name in methods}
        for _ in range(8):  # interleaved, so that drift affects all methods alike
            for name, method in methods.items():
                start, token_count = self.clock(), method()
                token_seconds[name].append((self.clock() - start) / token_count)
        medians = {name: statistics.median(times[1:]) for name, times in token_seconds.items()}
        for name, seconds in medians.items():
            ratio = seconds / min(medians.values())
            print(f"Generation, {name}: {seconds * 1e6:.0f} us per token ({ratio:.1f}x)")

    def report_memory(self):
        """Linux only. The text is the fables, repeated."""
        data = self.fables.read_bytes()
        for size in (250_000, 2_500_000, 25_000_000):
            file = self.directory / f"{size}.txt"
            file.write_bytes(data * round(size / len(data)))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak = process.submit(_measure_peak_megabytes, file, torch.get_num_threads()).result()
            print(f"Peak memory with {file.stat().st_size / 1e6:.1f} MB of text: {peak:.0f} MB")


def _find_time_to_perplexity(epochs, perplexity):
    return next((seconds for score, seconds in epochs if score <= perplexity), float("nan"))


def _generate_incrementally(run, token_count):
    """Generates whole stories until ``token_count`` are sampled, and returns the exact count."""
    with mock.patch("fused_ntm.text.generation.sample_token", _CountingSampler()) as sampler:
        while sampler.count < token_count:
            run.generate(seed=sampler.count)
    return sampler.count


class _CountingSampler:
    count = 0

    def __call__(self, *arguments):
        self.count += 1
        return sample_token(*arguments)


@torch.inference_mode()
def _generate_from_windows(model, layer, token_count):
    """Re-encodes the window for each token: same weights and sampler, no unigram cache or detokenizer."""
    ids, rng = [0] * WINDOW, np.random.default_rng(0)
    for _ in range(token_count):
        inputs = model.embedding[torch.tensor(ids[-WINDOW:])] * INPUT_SCALE
        features = model.projection(layer(inputs)[0][-1])
        ids.append(sample_token(torch.addmv(model.bias, model.embedding, features).numpy(), 0.8, None, rng))
    return token_count


def _measure_peak_megabytes(file, threads):
    """The peak RSS of a process that reads ``file``, trains for one review interval and saves."""

    def stop_training(*_):
        raise StopIteration

    torch.set_num_threads(threads)
    with suppress(StopIteration):
        text.train(file, out=file.with_suffix(""), device="cpu", progress=stop_training)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


PARTS = ("counts", "default", "generation", "memory", "classic")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.text", description=__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--threads", type=int, default=1, help="1 measures CPU time, more measure wall time")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as directory:
        benchmark = TextBenchmark(
            options.book, Path(directory), time.process_time if options.threads == 1 else time.perf_counter
        )
        for part in PARTS:
            if part in options.parts:
                getattr(benchmark, f"report_{part}")()
