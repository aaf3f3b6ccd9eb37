"""The files of one run. Every release opens the formats of all earlier ones."""

import errno
import io
import json
import logging
import os
import re
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

FORMAT = "fused-ntm run"
VERSION = 2
REPLACE_TIMEOUT = 10.0  # seconds; Windows cannot replace a file until its readers close it
_NO_LOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_HEADER = {"format": FORMAT, "version": VERSION}
_FORMAT_1_MOMENT_KEYS = {  # for Adam, RMSprop and GravesRMSProp, the moments whose key has changed
    frozenset({"mean", "square"}): {"mean": "exp_avg", "square": "exp_avg_sq"},
    frozenset({"square"}): {"square": "square_avg"},
    frozenset({"mean", "variance", "velocity"}): {},
}
_LOGGER = logging.getLogger(__name__)


class RunError(RuntimeError):
    """A run cannot be read, started or continued. The message is one line."""


class FileInUseError(RunError):
    """A file could not be replaced, because another process has it open."""


class Curves(NamedTuple):
    """Which fields of the records make a run's learning curves. A record may lack any of them."""

    x: str
    y: tuple[str, ...]
    unit: str  # of every `y`
    label: str  # identifies the run in a legend


class RunMetadata(NamedTuple):
    """What ``settings.json`` holds."""

    kind: str  # the application that wrote it
    settings: dict[str, Any]  # everything that determines the run's results
    budget: int  # not a setting, since a resumed run may change it
    curves: Curves


class RunDirectory:
    """Any process may read a run at any time. Only one that holds `acquire_lock` writes.

    The checkpoint holds a copy of the settings and of the log, so the run survives the loss of either file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.settings_file = self.path / "settings.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoint_file = self.path / "checkpoint.pt"
        self._metadata: RunMetadata | None = None  # as last read or written, so that a save needs no file

    @classmethod
    def open_numbered(cls, base_path: Path, *, latest: bool) -> "RunDirectory":
        """Create the next of ``base_path``, ``base_path-2``, …, or with ``latest`` open the last."""
        pattern = re.compile(rf"{re.escape(base_path.name)}(?:-([1-9][0-9]*))?")
        base_path.parent.mkdir(parents=True, exist_ok=True)
        matches = [pattern.fullmatch(name) for name in os.listdir(base_path.parent)]
        last_number = max((int(match[1] or 1) for match in matches if match), default=0)
        number = last_number if latest and last_number else last_number + 1
        while True:
            path = base_path if number == 1 else base_path.with_name(f"{base_path.name}-{number}")
            with suppress(FileExistsError):  # another process has just taken this number
                path.mkdir(exist_ok=latest)
                return cls(path)
            number += 1

    def contains_run(self) -> bool:
        return any(file.exists() for file in (self.settings_file, self.metrics_file, self.checkpoint_file))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and lock it. The OS releases the lock however the process ends."""
        with ExitStack() as stack:
            with _report_write_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    # A soft lock would outlive a killed run, and refuse to resume it.
                    stack.enter_context(
                        filelock.FileLock(self.path / ".lock", blocking=False, fallback_to_soft=False)
                    )
                except filelock.Timeout:
                    raise RunError(f"another run is writing to {self.path}") from None
                except OSError as error:
                    if error.errno not in _NO_LOCK_ERRNOS:
                        raise
                    _LOGGER.warning(
                        "The file system of %s has no file locks (%s): do not start a second run there",
                        self.path,
                        error.strerror,
                    )
            yield

    def write_metadata(self, metadata: RunMetadata) -> None:
        text = json.dumps(_encode_metadata(metadata), indent=2)
        _write_atomically(self.settings_file, f"{text}\n".encode(), REPLACE_TIMEOUT)
        self._metadata = _decode_metadata(json.loads(text))  # JSON turns tuples into lists

    def read_metadata(self, kind: str | None = None) -> RunMetadata:
        """Raises `RunError` if ``kind`` is not None and differs from the run's."""
        try:
            metadata = self._read_settings_file()
        except RunError as error:
            # Without a cause, the file is absent or belongs to another program or a newer release.
            is_lost = error.__cause__ is not None or not self.settings_file.is_file()
            if not (
                is_lost and self.checkpoint_file.is_file() and "kind" in (content := self._load_checkpoint())
            ):
                raise
            with report_parse_errors(self.checkpoint_file):
                metadata = _decode_metadata(content)
            if self.settings_file.is_file() and metadata != self._metadata:
                _LOGGER.warning("%s; using the copy in %s", error, self.checkpoint_file.name)
        if kind not in (None, metadata.kind):
            raise RunError(f"{self.path} holds a {metadata.kind} run, not a {kind} run")
        self._metadata = metadata
        return metadata

    def _read_settings_file(self) -> RunMetadata:
        if not self.settings_file.is_file():
            raise RunError(f"{self.path} is not a run directory: it has no {self.settings_file.name}")
        with report_parse_errors(self.settings_file):
            content = json.loads(self.settings_file.read_bytes())
            return _decode_metadata(_check_header(self.settings_file, content))

    def write_checkpoint(
        self, state: Mapping[str, Any], history: Iterable[Mapping[str, Any]], *, wait: bool = True
    ) -> None:
        """Raises `FileInUseError` at once, or with ``wait`` after `REPLACE_TIMEOUT`."""
        buffer = io.BytesIO()
        metrics = _encode_records(history).decode()  # one string unpickles far faster than many dicts
        torch.save(
            {**_encode_metadata(self._metadata or self.read_metadata()), **state, "metrics": metrics}, buffer
        )
        _write_atomically(self.checkpoint_file, buffer.getvalue(), REPLACE_TIMEOUT if wait else 0)

    def read_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint in the current format, with its tensors on the CPU."""
        settings = self.read_metadata().settings
        if not self.checkpoint_file.exists():
            raise RunError(f"{self.path} has no checkpoint yet")
        content = self._load_checkpoint()
        if content.get("settings") != settings:
            raise RunError(
                f"{self.checkpoint_file} was written with other settings than {self.settings_file}"
            )
        return content

    def _load_checkpoint(self) -> dict[str, Any]:
        buffer = io.BytesIO(self.checkpoint_file.read_bytes())
        with report_parse_errors(self.checkpoint_file):
            archive = zipfile.ZipFile(buffer)
            # torch.load ignores the checksums. They are all 0 after `set_crc32_options(False)`.
            if any(member.CRC for member in archive.infolist()) and (name := archive.testzip()):
                raise RunError(
                    f"{self.checkpoint_file} is damaged: archive member {name!r} fails its CRC check"
                )
            buffer.seek(0)
            content = torch.load(buffer, map_location="cpu", weights_only=True, mmap=False)
            if _check_header(self.checkpoint_file, content)["version"] == 1:
                content["optimizer"] = _migrate_optimizer_state(content["optimizer"])
            return content

    def append_metrics(self, record: Mapping[str, Any]) -> None:
        with _report_write_errors(self.metrics_file), self.metrics_file.open("ab") as file:
            file.write(_encode_records([record]))

    def write_metrics(self, records: Iterable[Mapping[str, Any]]) -> None:
        _write_atomically(self.metrics_file, _encode_records(records), REPLACE_TIMEOUT)

    def read_metrics(self) -> list[dict[str, Any]]:
        """One record per review: those of the checkpoint, then the later ones of the log."""
        history = []
        with suppress(RunError):  # the log is readable without a valid checkpoint
            history = self.read_history(self.read_checkpoint())
        last_step = history[-1]["step"] if history else 0
        return history + [record for record in self._read_log() if record["step"] > last_step]

    def read_history(self, checkpoint: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The records up to the step of ``checkpoint``. If it has no copy of them, some may be missing."""
        with report_parse_errors(self.checkpoint_file):
            if "metrics" in checkpoint:
                return _decode_records(checkpoint["metrics"].encode())
            step = checkpoint["position"]["step"]
        return [record for record in self._read_log() if record["step"] <= step]

    def _read_log(self) -> list[dict[str, Any]]:
        return _decode_records(self.metrics_file.read_bytes()) if self.metrics_file.exists() else []


@contextmanager
def report_parse_errors(file: Path) -> Iterator[None]:
    """Report any exception as damage to ``file``, since parsers raise many types for invalid data."""
    try:
        yield
    except (RunError, PermissionError):
        raise
    except Exception as error:
        raise RunError(f"{file} is damaged, or was not written by fused-ntm") from error


def _check_header(file: Path, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise RunError(f"{file} was not written by fused-ntm")
    if content["version"] > VERSION:
        raise RunError(
            f"{file} has format version {content['version']}, and this release reads up to {VERSION}: "
            "upgrade fused-ntm"
        )
    return content


def _migrate_optimizer_state(state: Mapping[str, Any]) -> dict[str, dict[str, torch.Tensor]]:
    """Convert format 1's ``{"updates": count, moment: {parameter: tensor}}`` to ``{parameter: state}``."""
    moments = {moment: tensors for moment, tensors in state.items() if moment != "updates"}
    keys = _FORMAT_1_MOMENT_KEYS[frozenset(moments)]
    step = {"step": torch.tensor(float(state["updates"]))} if "square" in moments else {}  # Graves has none
    return {
        name: step | {keys.get(moment, moment): tensors[name] for moment, tensors in moments.items()}
        for name in next(iter(moments.values()))
    }


def _encode_metadata(metadata: RunMetadata) -> dict[str, Any]:
    return {**_HEADER, **metadata._asdict(), "curves": metadata.curves._asdict()}


def _decode_metadata(content: Mapping[str, Any]) -> RunMetadata:
    curves = Curves(**{**content["curves"], "y": tuple(content["curves"]["y"])})
    return RunMetadata(content["kind"], dict(content["settings"]), int(content["budget"]), curves)


def _encode_records(records: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def _decode_records(data: bytes) -> list[dict[str, Any]]:
    """One record per step, in order. A line that lacks the fields which the loop adds is skipped."""
    records = {}
    for line in data.splitlines():
        with suppress(ValueError, TypeError, KeyError):
            record = json.loads(line)
            if all(isinstance(record[name], (int, float)) for name in ("step", "skipped", "seconds")):
                records[record["step"]] = record
    return [records[step] for step in sorted(records)]


@contextmanager
def _report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def _write_atomically(file: Path, data: bytes, timeout: float) -> None:
    """After a crash at any point, ``file`` holds either all of its old bytes or all of the new."""
    partial_file = file.with_name(f"{file.name}.partial")
    with _report_write_errors(file):
        try:
            with partial_file.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
        except BaseException:
            partial_file.unlink(missing_ok=True)
            raise
        deadline = time.monotonic() + timeout
        while True:
            try:
                partial_file.replace(file)
                return
            except PermissionError as error:
                if time.monotonic() >= deadline:
                    raise FileInUseError(
                        f"cannot replace {file}, which another process may have open ({error.strerror}): "
                        f"its new version is {partial_file}"
                    ) from error
                time.sleep(0.05)
