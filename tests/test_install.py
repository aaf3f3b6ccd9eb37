"""Installing the package, and collecting the GPU tests without the optional packages."""

import json
import os
import shutil
import sys
import venv
from pathlib import Path

import pytest
import torch

from tests.support.project import ROOT, SOURCES, run_command


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree's sources, as a separate repository."""
    directory = tmp_path_factory.mktemp("checkout")
    for name in ("fused_ntm", "kernels", "tests"):
        shutil.copytree(
            ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    git = "git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@localhost"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        run_command(*git, *arguments)
    return directory


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_works_outside_checkout(checkout, tmp_path, source):
    builder = venv.EnvBuilder()
    builder.create(tmp_path / "env")
    paths = builder.ensure_directories(tmp_path / "env")
    site = Path(
        run_command(paths.env_exe, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    )
    # Exposes this environment's packages and pip, but not its editable install.
    (site / "libraries.pth").write_text(str(Path(torch.__file__).parents[1]))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run_options = {"cwd": tmp_path, "env": environment}
    pip, offline = (paths.env_exe, "-m", "pip"), ("--no-deps", "--no-index", "--no-build-isolation")
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        run_command(*pip, "wheel", *offline, checkout, **run_options)
        (requirement,) = tmp_path.glob("*.whl")
    run_command(*pip, "install", *offline, "--ignore-installed", requirement, **run_options)

    packages = sorted(path.name for path in site.iterdir() if path.is_dir() and path.suffix != ".dist-info")
    assert packages == ["fused_ntm", "fused_ntm_kernels"]
    assert all((site / package / "py.typed").exists() for package in packages)
    modules = {".".join(file.relative_to(site).with_suffix("").parts) for file in site.rglob("*.py")}
    assert modules == set(SOURCES)
    package_file = run_command(
        paths.env_exe, "-c", "import fused_ntm_kernels as kernels; print(kernels.__file__)", **run_options
    )
    assert Path(package_file.strip()).is_relative_to(site)

    command = Path(paths.bin_path, "fused-ntm")
    # The two installs hold the same files, so only one trains to the end. Chance is 80 wrong bits.
    budget_options, max_wrong_bits = ((), 0.1) if source == "wheel" else (("--sequences", 64), 100)
    run_command(command, "train", "copy", *budget_options, **run_options)
    assert (
        json.loads(run_command(command, "eval", "runs/copy", "--json", **run_options))["wrong_bits"]
        < max_wrong_bits
    )


@pytest.mark.long
def test_gpu_tests_collect_without_optional_packages():
    missing_packages = [
        "hypothesis",
        "typer",
        "rich",
        "matplotlib",
        "expecttest",
        "onnx",
        "onnxscript",
        "xdist",
    ]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({missing_packages})); import pytest; "
        "sys.exit(pytest.main('-p pytest_benchmark.plugin --collect-only -q -m gpu tests'.split()))"
    )
    output = run_command(
        sys.executable, "-c", script, cwd=ROOT, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    assert "tests/integration/test_cuda.py::" in output
