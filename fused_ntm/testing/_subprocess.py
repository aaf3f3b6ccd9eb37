"""Runs a user's ``"module:function"`` in a subprocess.

Triton chooses between interpreting and compiling when a kernel is defined, so `sanitize` and
`compile_report` cannot share the caller's process. A subprocess also isolates their patches and crashes.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class EntryError(ValueError):
    """The ``"module:function"`` does not resolve to a callable."""


class InterpreterLimitError(RuntimeError):
    """A kernel uses something that only a GPU can run."""


def resolve_entry(entry: str) -> Callable[[], Any]:
    try:
        function = pkgutil.resolve_name(entry)
    except (ImportError, AttributeError, ValueError) as error:
        raise EntryError(f"cannot load entry {entry!r}: {error}") from error
    if not callable(function):
        raise EntryError(f"entry {entry!r} must name a function, got {type(function).__name__}")
    return function


def check_entry(entry: Any) -> None:
    if not isinstance(entry, str):
        raise TypeError(f'entry must be a string of the form "module:function", got {type(entry).__name__}')
    module, _, function = entry.partition(":")
    if not module or not function or module == "__main__":
        raise EntryError(f'entry must be "module:function" with an importable module, got {entry!r}')
    if find_spec("triton") is None:
        raise ModuleNotFoundError("this check needs Triton: pip install 'fused-ntm[triton]'", name="triton")


def call_in_subprocess(function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str]) -> Any:
    """``function(*arguments)`` in a new Python process with this one's ``sys.path``."""
    search_path = os.pathsep.join(os.path.abspath(directory) for directory in sys.path)
    with tempfile.TemporaryDirectory() as directory:
        pickle_file = Path(directory, "call.pickle")
        pickle_file.write_bytes(pickle.dumps((function, arguments)))
        script = f"from {__name__} import serve_call; serve_call()"
        process = subprocess.run(
            [sys.executable, "-P", "-X", "faulthandler", "-c", script, pickle_file],
            env={**os.environ, **environment, "PYTHONPATH": search_path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if process.returncode:
            raise RuntimeError(f"the subprocess exited with status {process.returncode}:\n{process.stdout}")
        result = pickle.loads(pickle_file.read_bytes())
    sys.stderr.write(process.stdout)  # the kernel's prints; the caller's stdout may be JSON
    if isinstance(result, EntryError):
        raise result
    return result


def serve_call() -> None:
    """The subprocess's entry point: replaces the pickled call in ``sys.argv[1]`` with its result."""
    pickle_file = Path(sys.argv[1])
    function, arguments = pickle.loads(pickle_file.read_bytes())
    try:
        result = function(*arguments)
    except EntryError as error:
        result = error
    pickle_file.write_bytes(pickle.dumps(result))


def capture_traceback(function: Callable[[], Any]) -> tuple[Any, str | None]:
    """``(result, None)``, or ``(None, traceback)`` if ``function`` raises."""
    try:
        return function(), None
    except InterpreterLimitError as error:
        return None, str(error)
    except Exception:
        return None, traceback.format_exc()
