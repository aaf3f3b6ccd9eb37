"""The ``fused-ntm`` command. Each command imports torch in its body, so that ``--help`` is instant."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import typer

from fused_ntm.cli import bench, info, tasks, text, tune, verify
from fused_ntm.cli.console import escape_text, show_log_messages

app = typer.Typer(
    help="Fused kernels for Neural Turing Machines and gated recurrent layers.",
    add_completion=False,
    rich_markup_mode=None,  # rich's help takes longer to import than all the rest
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command("train")(tasks.train)
app.command("eval")(tasks.evaluate)
app.command("plot")(tasks.plot)
app.add_typer(text.app, name="text")
app.command("verify")(verify.verify)
app.command("bench")(bench.bench)
app.command("tune")(tune.tune)
app.command("info")(info.info)


def _reduce_garbage_collection() -> None:
    """Importing torch and its compiler creates about a million objects, which every full collection scans."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # excludes them from the collections at interpreter shutdown


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. ``python -X dev -m fused_ntm`` shows tracebacks."""
    if arguments is None:  # run as a program, so the process's settings are the command's to change
        arguments = sys.argv[1:]
        _reduce_garbage_collection()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    is_secondary_rank = (
        "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"
    )  # only rank 0 prints
    try:
        with show_log_messages(), redirect_stdout(io.StringIO() if is_secondary_rank else sys.stdout):
            return app(arguments or ["--help"], prog_name="fused-ntm", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
    except (ValueError, RuntimeError, OSError, MemoryError) as error:
        if sys.flags.dev_mode:
            raise
        message, status = str(error).strip() or type(error).__name__, 1
    print(f"fused-ntm: {escape_text(message.splitlines()[0])}", file=sys.stderr)
    return status
