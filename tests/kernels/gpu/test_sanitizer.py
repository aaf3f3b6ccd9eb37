"""Every kernel, interpreted at its edge cases: correct values, and no out-of-bounds access or race."""

import pytest

from fused_ntm import testing
from tests.kernels.gpu.inventory import COOPERATIVE_KERNELS, NTM_KERNELS, OP_KERNELS, RNN_KERNELS
from tests.kernels.gpu.suites import format_entry

pytest.importorskip("triton")

SUITES = {
    "EDGE_OPS": OP_KERNELS,
    "EDGE_NTMS": NTM_KERNELS,
    "EDGE_RNNS": RNN_KERNELS,
    "EDGE_COOPERATIVE": COOPERATIVE_KERNELS,
}


@pytest.mark.parametrize("suite", SUITES)
def test_kernels_match_reference_without_sanitizer_findings(suite):
    report = testing.sanitize(format_entry(suite, "assert_matches_reference"), strict=True)
    assert report.passed, str(report)
    assert set(report.launches) == SUITES[suite]
