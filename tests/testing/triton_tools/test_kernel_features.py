"""`check_op` and `sanitize` on kernels that use autotuning, libdevice and inline assembly."""

import os

import pytest
import torch

from fused_ntm import testing

triton = pytest.importorskip("triton")
tl = triton.language
from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.cuda.libdevice import erf  # noqa: E402

pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="kernels run on the GPU")


@triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 4)], key=["size"])
@triton.heuristics({"IS_EVEN": lambda arguments: arguments["size"] % arguments["BLOCK"] == 0})
@triton.jit
def activation_kernel(source, target, size, MODE: tl.constexpr, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + index, None if IS_EVEN else index < size)
    if MODE == "asm":
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float32, True, 1)
    if MODE == "bessel":
        values = libdevice.j0(values)
    values = libdevice.tanh(values) + libdevice.pow(erf(values), 2.0)
    if MODE == "masked lanes":
        values += tl.sum(values)
    tl.store(target + index, values, index < size)


def apply_activation(source, mode=""):
    target, size = torch.empty_like(source), source.numel()
    activation_kernel[lambda meta: (triton.cdiv(size, 8 if mode == "fixed grid" else meta["BLOCK"]),)](
        source, target, size, mode
    )
    return target


def check_activation(mode):
    return testing.check_op(
        lambda source: apply_activation(source, mode),
        reference=lambda source: source.tanh() + source.erf() ** 2,
        samples=[(torch.randn(7),)],
        dtypes=[torch.float32],
        gradients=False,
        strided=False,
    )


def launch_each_mode():
    for mode in ("", "masked lanes", "asm"):
        apply_activation(torch.randn(7), mode)


def test_check_op_runs_each_config_of_libdevice_kernel():
    report = check_activation("")
    assert report, str(report)
    (case,) = check_activation("fixed grid").failures
    assert all(problem.endswith("{'activation_kernel': {'BLOCK': 4}}") for problem in case.problems), case


@pytest.mark.parametrize(("mode", "feature"), [("asm", "inline_asm"), ("bessel", "libdevice.j0")])
def test_check_op_reports_interpreter_limit(mode, feature):
    (case,) = check_activation(mode).failures
    assert f"activation_kernel cannot be checked without a GPU: {feature}" in case.problems[0]


@pytest.mark.long
def test_sanitize_tracks_libdevice_and_reports_interpreter_limit():
    report = testing.sanitize("tests.testing.triton_tools.test_kernel_features:launch_each_mode")
    assert [finding.rule for finding in report.findings] == ["undefined"], report
    assert report.error.startswith("activation_kernel cannot be checked without a GPU: inline_asm")
    assert "\n" not in report.error
