"""Learning curves, for runs of any kind."""

import os
from collections.abc import Sequence
from numbers import Real

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from fused_ntm.training import RunDirectory

_MAX_POINTS = 400  # a longer log is drawn as means of adjacent records
_MIN_LOG_SCALE_RATIO = 30  # of highest to lowest value; below it, a logarithmic axis has too few labels
_LINE_STYLES = ("-", "--", ":", "-.")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]  # one run directory, or several


def learning_curves(paths: Paths) -> Figure:
    """Plot the log of each run directory in ``paths``. The runs must log the same metric."""
    directories = open_run_directories(paths)
    run_curves = [directory.read_metadata().curves for directory in directories]
    metrics = {(curves.x, curves.unit) for curves in run_curves}
    if len(metrics) != 1:
        description = " and ".join(sorted(f"{unit} by {x}" for x, unit in metrics)) or "no run"
        raise ValueError(f"the runs must log one metric, got {description}")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, (directory, curves) in enumerate(zip(directories, run_curves)):
        records = directory.read_metrics()
        for field, style in zip(curves.y, _LINE_STYLES):
            pairs = [(record.get(curves.x), record.get(field)) for record in records]
            points = np.array(
                [pair for pair in pairs if all(isinstance(value, Real) for value in pair)], float
            )
            if len(points):
                means = [chunk.mean(0) for chunk in np.array_split(points, min(len(points), _MAX_POINTS))]
                name = get_run_label(directory) + (f": {escape_text(field)}" if len(curves.y) > 1 else "")
                marker = "." if len(points) < 50 else ""
                axes.plot(*np.transpose(means), marker + style, color=f"C{index}", label=name)
    ((x, unit),) = metrics
    axes.set(xlabel=escape_text(x), ylabel=escape_text(unit), title="Learning curves")
    if axes.lines and 0 < _MIN_LOG_SCALE_RATIO * axes.dataLim.ymin < axes.dataLim.ymax:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter("{x:,.10g}")
    add_grid_and_legend(axes)
    return figure


def open_run_directories(paths: Paths) -> list[RunDirectory]:
    return [RunDirectory(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]


def escape_text(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib parses text between dollar signs as math


def get_run_label(directory: RunDirectory) -> str:
    return escape_text(f"{directory.read_metadata().curves.label} ({directory.path.resolve().name})")


def add_grid_and_legend(axes: Axes) -> None:
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(fontsize="small")
