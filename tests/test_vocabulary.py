"""Identifiers use standard technical terms."""

import ast
import re

from tests.support.project import ROOT, SOURCES

# Each rejected word, and what to write instead.
STANDARD_TERMS = {
    "found": "actual",
    "wanted": "expected",
    "ours": "actual, fused",
    "theirs": "expected, baseline",
    "peer": "baseline",
    "folder": "directory",
    "places": "indices, offsets",
    "tape": "saved",
    "carry": "state",
    "fresh": "reset_state",
    "snapshot": "checkpoint",
    "adjoint": "backward",
    "widen": "upcast",
    "widened": "upcast",
    "desk": "workspace",
    "mail": "exchange_buffer",
    "dice": "rng",
    "spoil": "corrupt",
    "spoilt": "corrupted",
    "lively": "randomized",
    "namesake": "torch_class",
}
# Public or stored names, and those of Python and torch.
ALLOWED_NAMES = {"folder", "folders", "found_inf", "FileNotFoundError", "ModuleNotFoundError"}
IDENTIFIER_FIELDS = ("id", "arg", "name", "asname")


def list_nonstandard_names(source):
    """The variables, parameters, functions and classes in ``source`` whose name holds a rejected word."""
    names = {
        getattr(node, field, None) for node in ast.walk(ast.parse(source)) for field in IDENTIFIER_FIELDS
    }
    return sorted(
        name
        for name in names - ALLOWED_NAMES - {None}
        if STANDARD_TERMS.keys() & map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    )


def test_nonstandard_names_are_detected():
    source = "class NTMTape:\n def open_desk(found, foundation, folder): FRESH_STATE = 1"
    assert list_nonstandard_names(source) == ["FRESH_STATE", "NTMTape", "found", "open_desk"]


def test_identifiers_use_standard_terms():
    files = [
        *SOURCES.values(),
        *(file for name in ("tests", "bench", "examples") for file in (ROOT / name).rglob("*.py")),
    ]
    names = {str(file.relative_to(ROOT)): list_nonstandard_names(file.read_bytes()) for file in files}
    assert {file: entries for file, entries in names.items() if entries} == {}, f"use {STANDARD_TERMS}"
