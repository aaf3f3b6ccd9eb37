import pytest

from fused_ntm import testing

pytest.importorskip("triton")

KERNELS = "tests.testing.triton_tools.compiler_kernels"


@pytest.mark.long
def test_compile_report_measures_resources_on_default_targets():
    report = testing.compile_report(f"{KERNELS}:launch_valid_kernels")
    assert report.passed, report
    for target in ("sm_80", "sm_90", "sm_120", "gfx942"):
        ieee, tf32, unfenced, fenced = (kernel for kernel in report.kernels if kernel.target == target)
        assert ieee.constants == {"K": 16, "precision": "ieee"}
        assert (ieee.tf32, tf32.tf32) == (False, True)
        assert (unfenced.barriers, fenced.barriers) == (0, 1)
        assert (unfenced.shared, unfenced.spills, unfenced.warps) == (0, 0, 4)
        assert unfenced.dtypes == {"pair[0]": "float32", "pair[1]": "float16"}
        assert unfenced.shapes["pair[0]"] == (1024,)
        assert 0 < unfenced.registers < ieee.registers
        assert 0 < unfenced.instructions < ieee.instructions
    assert len(str(report).splitlines()) == 17


def test_compile_report_shows_spills_shared_memory_overflow_and_dtype_error():
    report = testing.compile_report(f"{KERNELS}:launch_faulty_kernels", targets=["sm_86", "gfx942"])
    assert not report.passed
    assert not report
    assert report.error is None
    for spilling, oversized, mistyped in (report.kernels[:3], report.kernels[3:]):
        assert spilling.spills > 0
        assert spilling.problem is None
        assert "131072 bytes of shared memory" in oversized.problem
        assert "total" in mistyped.problem


def test_compile_report_without_kernels_fails():
    assert not testing.CompileReport((), None).passed


@pytest.mark.parametrize("targets", [[], ["sm_90", "h100"]])
def test_compile_report_rejects_unknown_targets(targets):
    with pytest.raises(ValueError, match="targets must be a non-empty subset of sm_80"):
        testing.compile_report(f"{KERNELS}:launch_valid_kernels", targets=targets)
