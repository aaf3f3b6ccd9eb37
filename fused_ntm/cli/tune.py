"""The command ``tune``."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from fused_ntm.cli.console import escape_text, print_table, show_progress

if TYPE_CHECKING:
    from fused_ntm.benchmark import TuningReport


def _make_option(metavar: str, help: str, default: str) -> Any:
    return Option(metavar=metavar, help=f"{help} May be repeated.  [default: {default}]")


def tune(
    cell: Annotated[list[str] | None, _make_option("NAME", "LSTM or GRU.", "both")] = None,
    precision: Annotated[
        list[str] | None,
        _make_option(
            "NAME", "tf32 (torch's default for float32), float32 (IEEE), float16 or bfloat16.", "all"
        ),
    ] = None,
    hidden_size: Annotated[list[int] | None, _make_option("N", "Hidden size.", "16 to 1024")] = None,
    batch: Annotated[list[int] | None, _make_option("N", "Batch size.", "1 to 128")] = None,
    device: Annotated[str, Option("--device", metavar="DEVICE", help="The GPU to tune for.")] = "cuda",
    seconds: Annotated[float, Option(metavar="X", help="The time limit.")] = 280,
    directory: Annotated[
        Path | None,
        Option(metavar="DIR", help="Output directory.  [default: the one that the library reads]"),
    ] = None,
) -> None:
    """Verify and time the LSTM and GRU kernels on this GPU, and save the best as its defaults."""
    from fused_ntm import benchmark

    sizes: dict[str, Any] = {"cells": cell, "precisions": precision, "hidden_sizes": hidden_size}
    try:
        with show_progress("sizes") as progress:
            report = benchmark.tune(
                **sizes,
                batch_sizes=batch,
                device=device,
                seconds=seconds,
                directory=directory,
                progress=progress,
            )
    except KeyboardInterrupt:
        print("Interrupted. The sizes that were finished are saved.", file=sys.stderr)
        raise
    _print_report(report)
    if not any(entry.forward for entry in report.entries):
        raise Exit(1)


def _format_range(sizes: tuple[int, int]) -> str:
    return "-".join(map(str, dict.fromkeys(sizes)))


def _print_report(report: "TuningReport") -> None:
    table = [["cell", "precision", "hidden", "batch", "inference", "from T", "training", "from T"]]
    for entry, speedups in zip(report.entries, report.speedups):
        table.append(
            [entry.cell, entry.precision, *map(_format_range, (entry.hidden_sizes, entry.batch_sizes))]
        )
        for mode in ("inference", "training"):
            table[-1] += [f"{speedups[mode]:.2f}x" if speedups else "-", str(entry.min_lengths[mode] or "-")]
    if report.entries:
        print("Speedup over cuDNN at T = 256, and the sequence length from which `auto` selects the kernel:")
        print_table(table)
        print(f"Saved in {escape_text(report.path)}")
    for failure in report.failures:
        print(f"Rejected {escape_text(failure.splitlines()[0])}")
    if report.remaining:
        count, first = len(report.remaining), report.remaining[0]
        print(f"The time limit left {count} sizes untuned, from {first} on. Raise --seconds, or pass sizes.")
