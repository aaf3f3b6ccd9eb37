"""Mutation tests: each mutant is applied to a copy of the kernels, and its check must detect it."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import fused_ntm_kernels
from fused_ntm import testing
from tests.mutation import entry_points
from tests.mutation.registry import MUTANTS, BoundsCheck, CompilerCheck, SanitizerCheck, ValueCheck

KERNELS_DIRECTORY = Path(fused_ntm_kernels.__file__).parent


def parametrize_mutants(check_type):
    mutants = [mutant for mutant in MUTANTS if isinstance(mutant.check, check_type)]
    return pytest.mark.parametrize(
        "mutant", mutants, ids=[f"{mutant.file[:3]}: {mutant.name}" for mutant in mutants]
    )


def apply_mutation(mutant):
    source = (KERNELS_DIRECTORY / mutant.file).read_text("utf-8")
    assert source.count(mutant.original) == 1, (
        f"{mutant.file} has changed: update {mutant.name!r} in registry.py"
    )
    return source.replace(mutant.original, mutant.replacement)


@pytest.fixture
def package_directory(mutant, tmp_path):
    """Contains the mutated package."""
    if mutant.file.startswith("gpu"):
        pytest.importorskip("triton")
    copy = shutil.copytree(
        KERNELS_DIRECTORY, tmp_path / KERNELS_DIRECTORY.name, ignore=shutil.ignore_patterns("__pycache__")
    )
    (copy / mutant.file).write_text(apply_mutation(mutant), "utf-8")
    return str(tmp_path)


@pytest.fixture(scope="module")
def process_context():
    """Forking from a server that has imported torch saves seconds per mutant."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._inductor.config"])
    return context


@parametrize_mutants(tuple)
def test_mutant_applies_to_source(mutant):
    compile(apply_mutation(mutant), mutant.file, "exec")


@pytest.mark.long
@parametrize_mutants(ValueCheck)
def test_check_op_detects_mutant(mutant, package_directory, process_context):
    backend = "triton" if mutant.file.startswith("gpu") else "cpu"
    with ProcessPoolExecutor(1, process_context) as pool:
        problems = pool.submit(entry_points.check_values, package_directory, backend, *mutant.check).result()
    assert problems, "the mutant survived"
    assert not problems[0].startswith("raised"), "the mutant raised instead of giving wrong values"


@pytest.mark.long
@parametrize_mutants(BoundsCheck)
def test_bounds_check_detects_mutant(mutant, package_directory, process_context):
    with ProcessPoolExecutor(1, process_context) as pool:
        problems = pool.submit(entry_points.check_bounds, package_directory, mutant.check.op).result()
    assert "out-of-bounds access" in "".join(problems)


@pytest.mark.long
@parametrize_mutants(SanitizerCheck)
def test_sanitizer_detects_mutant(mutant, package_directory, monkeypatch):
    monkeypatch.syspath_prepend(package_directory)
    report = testing.sanitize(f"{entry_points.__name__}:{mutant.check.entry_point}", strict=True)
    assert report.error is None, report.error
    assert mutant.check.rule in {finding.rule for finding in report.findings}, str(report)


@pytest.mark.long
@parametrize_mutants(CompilerCheck)
def test_compile_report_detects_mutant(mutant, package_directory, monkeypatch):
    monkeypatch.syspath_prepend(package_directory)
    report = testing.compile_report(f"{entry_points.__name__}:{mutant.check.entry_point}", targets=["sm_90"])
    assert any(getattr(kernel, mutant.check.field_name) for kernel in report.kernels), str(report)


@pytest.mark.long
def test_value_checks_pass_without_mutation(backend):
    backend_directory = "gpu" if backend.name == "triton" else "cpu"
    checks = {
        mutant.check
        for mutant in MUTANTS
        if mutant.file.startswith(backend_directory) and isinstance(mutant.check, ValueCheck)
    }
    for check in sorted(checks):
        assert entry_points.find_problems(backend.device, *check) == []


@pytest.mark.long
def test_entry_points_pass_without_mutation():
    pytest.importorskip("triton")
    for report in (
        testing.sanitize(f"{entry_points.__name__}:run_all", strict=True),
        compiled := testing.compile_report(f"{entry_points.__name__}:run_address_and_gru", targets=["sm_90"]),
    ):
        assert report.passed, str(report)
    assert not any(kernel.tf32 for kernel in compiled.kernels)
