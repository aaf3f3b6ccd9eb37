"""Printing: results go to standard output, and everything else to standard error."""

import logging
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from typer import Option

_LOGGER_NAMES = ("fused_ntm", "fused_ntm_kernels")
_LOG_INTERVAL_SECONDS = 5.0  # between progress lines when standard error is not a terminal

Device = Annotated[
    str | None,
    Option("--device", metavar="DEVICE", help="The torch device.  [default: cuda if present, else cpu]"),
]


def escape_text(text: object) -> str:
    """Escape the control characters of ``text``, so that a terminal does not interpret them."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) == "Cc" else char for char in str(text))


@contextmanager
def report_interrupt() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted. The same command with --resume continues the run.", file=sys.stderr)
        raise


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar replaces the stream in order to print above itself.
        print(escape_text(record.getMessage()), file=sys.stderr)


@contextmanager
def show_log_messages() -> Iterator[None]:
    """Show what the library logs, such as that it is compiling a kernel."""
    handler = _ConsoleHandler()
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGER_NAMES)}
    for logger in levels:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)


def print_table(rows: Sequence[Sequence[str]], align: Callable[[str, int], str] = str.rjust) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(map(align, row, widths)).rstrip())


def _format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60:,}:{minutes % 60:02}:{second:02}"


@contextmanager
def show_progress(unit: str) -> Iterator[Callable[[int, int, str], None]]:
    """Yields ``update_progress(completed, total, status)``. The bar appears at the first call."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        "at most",
        TimeRemainingColumn(compact=True),
        "left",
    )
    # No auto_refresh: its thread would compete for the GIL.
    bar = Progress(
        BarColumn(16), *columns, console=console, auto_refresh=False, redirect_stdout=False, transient=False
    )
    task = bar.add_task("", start=False)
    interval = 0.2 if console.is_interactive else _LOG_INTERVAL_SECONDS
    first_update: tuple[float, int] | None = None
    last_print_time = -interval

    def update_progress(completed: int, total: int, status: str) -> None:
        nonlocal first_update, last_print_time
        now = time.monotonic()
        if first_update is None:  # the rate excludes startup and compilation
            first_update = now, completed
            bar.reset(task, total=total, completed=completed)
        rate = (completed - first_update[1]) / (now - first_update[0]) if now > first_update[0] else 0
        description = (
            f"{completed:,} {unit}, {rate:,.0f}/s, {status}" if rate else f"{completed:,} {unit}, {status}"
        )
        bar.update(task, completed=completed, description=escape_text(description))
        if now - last_print_time < interval:
            return
        last_print_time = now
        if console.is_interactive:
            bar.start()
            bar.refresh()
        else:
            time_left = f", at most {_format_duration(max(0, total - completed) / rate)} left" if rate else ""
            print(escape_text(description) + time_left, file=sys.stderr)

    try:
        yield update_progress
    finally:
        if bar.live.is_started:
            bar.stop()
