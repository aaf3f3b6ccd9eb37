"""Subprocesses that serve function calls, and that are killed when a call exceeds its timeout.

`multiprocessing` would import the caller's main module again, and cannot interrupt a running task.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any


class WorkerError(RuntimeError):
    """A call raised, crashed its process or timed out."""


class Worker:
    """One subprocess, which is replaced after any failure: a CUDA error outlives the call that caused it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._environment = {**os.environ, **environment, "PYTHONPATH": search_path}
        self._lock = threading.Lock()
        self._is_closed = False
        self._start_process()

    def _start_process(self) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            script = f"from {__name__} import serve_calls; serve_calls({descriptor})"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", script],
                env=self._environment,
                pass_fds=[descriptor],
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches only the parent, which then closes its workers
            )

    def _kill_process(self) -> None:
        self._process.kill()
        self._process.wait()

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """``function(*arguments)`` in the subprocess. ``timeout`` is in seconds."""
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(timeout):
                error, result = self._connection.recv()
            else:
                error = f"timed out after {timeout:.0f} s"
        except (EOFError, OSError):
            error = f"its process ended with status {self._process.wait()}"
        if error is None:
            return result
        with self._lock:
            self._kill_process()
            self._connection.close()
            if not self._is_closed:
                self._start_process()
        raise WorkerError(error)

    def close(self) -> None:
        """Kill the subprocess. A call that another thread has in progress raises `WorkerError`."""
        with self._lock:
            self._is_closed = True
            self._kill_process()


def serve_calls(descriptor: int) -> None:
    connection = Connection(descriptor)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:  # the parent has ended
            return
        try:
            connection.send((None, function(*arguments)))
        except Exception as error:
            connection.send((f"{type(error).__name__}: {error}".strip(), None))
