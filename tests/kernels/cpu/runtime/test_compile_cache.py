"""Compiling the kernels and caching them on disk, each time in a new process."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from fused_ntm_kernels.cpu.runtime import system
from tests.support.project import ROOT, run_command

pytestmark = pytest.mark.long

SCRIPT = """
import logging, sys
import torch
from fused_ntm_kernels import cpu

logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("fused_ntm_kernels").setLevel(logging.INFO)
for B, N, dtype in ((1, 1, torch.float32), (7, 50, torch.float32), (2, 3, torch.bfloat16)):
    memory, weights = torch.ones(B, N, 4, dtype=dtype), torch.ones(B, 1, N, dtype=dtype)
    cpu.launch_read_forward([memory, weights], out := torch.zeros(B, 1, 4, dtype=dtype))
    assert (out == N).all(), out
print(cpu.__file__)
"""


class Install:
    """A copy of the kernels with an empty cache, and an empty home directory."""

    def __init__(self, directory):
        self.directory, self.home = directory, directory / "home"
        self.sources = directory / "fused_ntm_kernels" / "cpu"
        ignore_cache = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "kernels" / "fused_ntm_kernels", self.sources.parent, ignore=ignore_cache)

    def make_read_only(self):
        # Unlike permission bits, a file named like the cache directory also blocks root.
        (self.sources / "runtime" / "__pycache__").touch()

    def run_script(self, **variables):
        """Runs the script, and returns the names of the kernels whose compilation it logged."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(self.home)) | variables
        output = run_command(sys.executable, "-c", SCRIPT, cwd=self.directory, env=environment)
        assert str(self.sources) in output
        return re.findall(r"^compiling the (.*) kernel", output, re.MULTILINE)


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_compile_cache_invalidated_only_by_source_change(install):
    kernel_names = install.run_script()
    assert kernel_names.count("float32 read_forward") == 1
    assert install.run_script() == []
    # Numba's cache alone checks only the entry point's source file.
    with (install.sources / "primitives" / "simd.py").open("a") as file:
        file.write("# changed\n")
    assert install.run_script() == kernel_names


def test_compile_cache_concurrent_processes(install):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: install.run_script(), range(2))
    assert first or second
    assert install.run_script() == []


@pytest.mark.skipif(sys.platform == "win32", reason="HOME does not set the user cache directory on Windows")
def test_compile_cache_read_only_install_uses_user_directory(install):
    install.make_read_only()
    assert install.run_script()
    assert list(install.home.rglob("*.nbi"))
    assert install.run_script() == []


@pytest.mark.skipif(sys.platform == "win32", reason="HOME does not set the user cache directory on Windows")
def test_compile_cache_no_writable_directory(install):
    install.make_read_only()
    install.home.touch()
    assert install.run_script()
    assert not list(install.directory.rglob("*.nbi"))


def test_compile_cache_custom_directory_and_truncated_files(install, tmp_path):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "numba_cache")}
    kernel_names = install.run_script(**variables)
    files = list(tmp_path.rglob("*.nbc"))
    assert {file.relative_to(tmp_path).parts[0] for file in files} == {"numba_cache"}
    for file, size in zip(files, cycle([0, 100])):
        os.truncate(file, size)
    assert install.run_script(**variables) == kernel_names
    assert install.run_script(**variables) == []


PYTEST_WITHOUT_AVX512 = """
import sys, pytest
from fused_ntm_kernels.cpu.runtime import system
assert system.VECTOR_BYTES == 32
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""
VALUE_TESTS = [
    "tests/kernels/cpu/primitives/test_numerics.py",
    "tests/kernels/cpu/primitives/test_matmul.py",
    "tests/nn/test_ntm_values.py::test_random_configurations_on_the_cpu",
    "tests/nn/test_rnn.py::test_random_configurations_on_the_cpu",
    "tests/ops/test_values.py::test_samples",
]


@pytest.mark.skipif("+avx2" not in system.FEATURES, reason="needs an x86 CPU with AVX2")
@pytest.mark.parametrize(
    ("name", "features", "keyword_filter"),
    [
        pytest.param("haswell", "+avx,+avx2,+fma", "not triton", id="avx2"),
        pytest.param("x86-64", "", "float32 and (numerics or ntm)", id="sse2-without-fma"),
    ],
)
def test_kernel_values_without_avx512(name, features, keyword_filter, tmp_path):
    environment = os.environ | {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    arguments = *VALUE_TESTS, "-k", keyword_filter
    run_command(sys.executable, "-c", PYTEST_WITHOUT_AVX512, *arguments, cwd=ROOT, env=environment)
