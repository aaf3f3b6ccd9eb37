"""The command ``bench``."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fused_ntm.cli.console import Device, escape_text, print_table, show_progress

if TYPE_CHECKING:
    from fused_ntm.benchmark import Results


def _make_size_option(help: str, default: int) -> Any:
    return Option(metavar="N", help=f"{help}  [default: {default}]")


def bench(
    subjects: Annotated[
        list[str] | None,
        Argument(
            metavar="[NAME]...", help="Layers or ops, such as NTMCell or address.  [default: NTM LSTM GRU]"
        ),
    ] = None,
    batch: Annotated[int | None, _make_size_option("Batch size.", 32)] = None,
    length: Annotated[int | None, _make_size_option("Sequence length.", 41)] = None,
    input_size: Annotated[int | None, _make_size_option("Input size.", 10)] = None,
    hidden_size: Annotated[int | None, _make_size_option("Hidden size.", 100)] = None,
    layers: Annotated[int | None, _make_size_option("Number of layers.", 1)] = None,
    heads: Annotated[
        int | None, _make_size_option("Number of heads; an NTM gets N read and N write heads.", 1)
    ] = None,
    memory_size: Annotated[
        str | None, Option(metavar="NxM", help="Memory rows and width.  [default: 128x20]")
    ] = None,
    controller: Annotated[
        str | None, Option(metavar="NAME", help="lstm or feedforward.  [default: lstm]")
    ] = None,
    dtype: Annotated[str, Option(metavar="NAME", help="float32, float64, bfloat16 or float16.")] = "float32",
    device: Device = None,
    compile: Annotated[bool, Option(help="Also time torch.compile, which takes most of the run.")] = True,
    seconds: Annotated[float, Option(metavar="X", help="Time spent on each candidate of a case.")] = 0.5,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Save the results in this new JSON file.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot the results in this new PNG, SVG or PDF file.")
    ] = None,
    compare: Annotated[
        tuple[Path, Path] | None, Option(metavar="OLD NEW", help="Compare two saved files instead of timing.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Benchmark the fused kernels against PyTorch, on this machine and at your sizes."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each of its starts and stops
    import torch

    from fused_ntm.benchmark import Results, survey, tables
    from fused_ntm.benchmark.runner import DEFAULT_SUBJECTS
    from fused_ntm.training import choose_device

    size_options = {
        "batch": batch,
        "length": length,
        "input_size": input_size,
        "hidden_size": hidden_size,
        "layers": layers,
        "heads": heads,
        "memory_size": _parse_memory_size(memory_size),
        "controller": controller,
    }
    sizes: dict[str, Any] = {name: value for name, value in size_options.items() if value is not None}
    if compare:
        if subjects or sizes or out or plot or as_json:
            raise ValueError("--compare cannot be combined with names, sizes, --out, --plot or --json")
        _print_escaped_table(tables.tabulate_changes(*map(Results.load, compare)))
        return
    if dtype not in ("float32", "float64", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, float64, bfloat16 or float16, got {dtype!r}")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {plot}")
    for path in filter(None, (out, plot)):
        if path.exists():
            raise FileExistsError(f"{path} exists: choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)

    with show_progress("cases") as progress:
        results = survey(
            subjects or DEFAULT_SUBJECTS,
            device=choose_device(device),
            dtype=getattr(torch, dtype),
            compile=compile,
            seconds=seconds,
            progress=progress,
            **sizes,
        )
    if as_json:
        print(results.to_json(), end="")
    else:
        _print_results(results)
    if out:
        results.save(out)
    if plot:
        from fused_ntm.plots.speed import plot_times

        plot_times(results).savefig(plot)


def _parse_memory_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d+)\s*[x×X,]\s*(\d+)\s*", text)):
        raise ValueError(f"memory_size must be rows x width, such as 128x20; got {text!r}")
    return int(match[1]), int(match[2])


def _print_escaped_table(table: list[list[str]]) -> None:
    print_table([[escape_text(text) for text in row] for row in table], str.ljust)


def _print_results(results: "Results") -> None:
    from fused_ntm.benchmark import tables

    print(f"{results.runs[0]['hardware']}\n{results.runs[0]['versions']}")
    for case in results.cases:
        print(f"\n{case.name}")
        _print_escaped_table(tables.tabulate_candidates(case))
        for name, reason in case.not_run.items():
            print(f"{name} was not run: {escape_text(reason)}")
