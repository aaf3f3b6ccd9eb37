import pytest

from fused_ntm import testing

pytest.importorskip("triton")

KERNELS = "tests.testing.triton_tools.sanitizer_kernels"
FAULTS = {
    "load_past_end": ("out-of-bounds", "source", "return tl.load(pointer + index"),
    "store_before_start": ("out-of-bounds", "out", "tl.store(out"),
    "ignore_stride": ("out-of-bounds", "source", "tl.load(source"),
    "overflow_offsets": ("out-of-bounds", "out", "tl.store(out"),
    "store_into_adjacent_view": ("out-of-bounds", "pairs[0].left", "tl.store(pairs"),
    "gather_before_start": ("out-of-bounds", "", "tl.gather("),
    "fill_autotuned": ("out-of-bounds", "out", "tl.store(out"),
    "load_through_descriptor": ("out-of-bounds", "source", ".load([0, 0])"),
    "reverse_through_scratch": ("load-after-store", "scratch", "tl.load(scratch"),
    "reverse_in_place": ("store-after-load", "alias", "tl.store(alias"),
    "store_twice": ("store-after-store", "out", "tl.store(out + 3"),
    "store_from_two_lanes": ("store-after-store", "out", "tl.store(out"),
    "accumulate_across_programs": ("race", "total", "tl.store(total"),
    "overwrite_other_program_input": ("race", "data", "tl.store(data"),
    "increment_output": ("uninitialised", "out", "tl.load(out"),
    "sum_masked_lanes": ("undefined", "out", "tl.store(out"),
    "exponentiate_masked_lanes": ("undefined", "out", "tl.store(out"),
    "upcast_masked_lanes": ("undefined", "out", "tl.store(out"),
    "reduce_max_of_masked_lanes": ("undefined", "out", "tl.store(out"),
    "add_masked_lanes_atomically": ("undefined", "out", "tl.atomic_add(out"),
    "increment_uninitialized_counter": ("uninitialised", "count", "tl.atomic_add(count"),
    "": ("unwritten", "result['out']", ""),
}


def test_sanitize_reports_exactly_each_fault_at_its_line():
    report = testing.sanitize(f"{KERNELS}:launch_faulty_kernels")
    assert not report.passed
    assert not report
    assert report.error is None
    actual = sorted((finding.kernel, finding.rule, finding.argument) for finding in report.findings)
    assert actual == sorted((kernel, rule, argument) for kernel, (rule, argument, _) in FAULTS.items()), (
        report
    )
    for finding in report.findings:
        assert FAULTS[finding.kernel][2] in finding.source, finding

    messages = {finding.kernel: str(finding) for finding in report.findings}
    assert "loads offset 5, outside shape [5]" in messages["load_past_end"]
    assert "load_masked(source, index, size, is_faulty)" in messages["load_past_end"]  # the caller
    assert "tl.store(scratch + index" in messages["reverse_through_scratch"]  # the other access
    assert "4 of 12 elements" in messages[""]


def test_sanitize_valid_kernels_pass():
    report = testing.sanitize(f"{KERNELS}:launch_valid_kernels")
    assert report.passed, report
    assert report.launches.keys() >= FAULTS.keys() - {""}
    assert report.launches["fill_autotuned"] == 2


def test_sanitize_autotune_configs_start_from_same_memory():
    report = testing.sanitize(f"{KERNELS}:launch_with_grid_too_small_for_one_config")
    assert report.error is None, report
    assert [*map(str, report.findings)] == ["unwritten: result[1]: 4 of 8 elements hold no defined value"]


def test_sanitize_strict_mode_with_raising_generator():
    report = testing.sanitize(f"{KERNELS}:launch_small_update_then_raise", strict=True)
    actual = [(finding.kernel, finding.rule, finding.argument) for finding in report.findings]
    assert actual == [("double_small_tile", "store-after-load", "data"), ("", "unwritten", "result[0]")]
    assert "ArithmeticError: launcher error" in str(report)


def test_sanitize_report_without_launches_or_with_error_fails():
    assert not testing.SanitizerReport((), {}, None).passed
    assert not testing.SanitizerReport((), {"kernel": 1}, "Traceback").passed
    assert testing.SanitizerReport((), {"kernel": 1}, None).passed


@pytest.mark.parametrize("entry", ["module", ":function", "__main__:function", f"{KERNELS}:missing"])
def test_sanitize_rejects_unresolvable_entry(entry):
    with pytest.raises(ValueError, match=entry):
        testing.sanitize(entry)


def test_sanitize_rejects_non_string_entry():
    with pytest.raises(TypeError, match="module:function"):
        testing.sanitize(print)
