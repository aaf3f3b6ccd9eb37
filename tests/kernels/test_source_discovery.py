"""A source file in a subdirectory escapes neither the kernel checks nor the CPU cache's fingerprint."""

import pytest

from fused_ntm_kernels.cpu.runtime.compile_cache import compute_fingerprint
from tests.kernels.gpu.inventory import find_kernels


def write_source(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_inventory_finds_kernels_in_subdirectories(tmp_path):
    write_source(tmp_path / "top.py", "@triton.jit\ndef top_kernel(): device_function()")
    write_source(tmp_path / "a" / "helper.py", "@triton.jit\ndef device_function(): pass")
    write_source(tmp_path / "a" / "b" / "nested.py", "@triton.jit(debug=True)\ndef nested_kernel(): pass")
    assert find_kernels(tmp_path) == {"top_kernel", "nested_kernel"}


@pytest.mark.parametrize(
    ("source", "invalidates"),
    [
        ("cpu/memory/content.py", True),
        ("cpu/cells/nested/lstm.py", True),
        ("interface.py", True),
        ("interface/cells.py", True),
        ("gpu/rnn/config.py", False),
    ],
)
def test_fingerprint_covers_every_cpu_source(tmp_path, source, invalidates):
    fingerprints = set()
    for version in ("old", "new"):
        write_source(tmp_path / version / source, f"# {version}")
        fingerprints.add(compute_fingerprint(tmp_path / version))
    assert len(fingerprints) == 1 + invalidates
