"""The repository's source files, and subprocesses that use them."""

import ast
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = {
    ".".join(file.relative_to(base).with_suffix("").parts): file
    for base, package in ((ROOT, "fused_ntm"), (ROOT / "kernels", "fused_ntm_kernels"))
    for file in (base / package).rglob("*.py")
}


def list_imports(file):
    """The dotted name of everything that ``file`` imports, at any depth."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def run_command(*command, **options):
    """The standard output of ``command``, which must succeed. ``options`` go to `subprocess.run`."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout
