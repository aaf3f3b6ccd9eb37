"""`make gpu-publish`, on synthetic results in a temporary checkout."""

import pytest

pytest.importorskip("matplotlib")

from bench.gpu_check import pages, publish
from bench.publish import replace_between_markers
from fused_ntm.benchmark import BenchmarkResult, Results
from fused_ntm.benchmark.cases.gpu import list_gpu_check_cases
from fused_ntm.benchmark.results import FUSED, RooflineBound
from fused_ntm.plots.speed import plot_speedups
from fused_ntm.testing.timer import Timing

CASES = list_gpu_check_cases()
SLOW_CASE = "copy-T41-B1-graphed-train"
README = "before\n{}stale{}\nafter\n".format(*pages.README_MARKERS)


def write_output(directory, cases, gpu_name="Test GPU 1", unmeasured=()):
    """The fused candidate is 4x as fast as the baseline in a graph, 2x without, and 0.5x in `SLOW_CASE`."""
    results = Results(unmeasured=dict.fromkeys(unmeasured, "timed out"))
    for case in cases:
        baseline_seconds = 5e-4 if case.name == SLOW_CASE else 4e-3 if case.graphed else 2e-3
        timings = {
            FUSED: Timing(1e-3, 0),
            "torch" if case.category == "rnn" else "jax": Timing(baseline_seconds, 0),
        }
        result = BenchmarkResult(
            case.name,
            case.category,
            case.group,
            "cuda",
            timings,
            {},
            case.list_targets(),
            RooflineBound(1e-6, "call"),
        )
        results.add(result, {"hardware": f"{gpu_name} with a CPU", "versions": "torch 2", "command": "make"})
    results.save(directory / "bench.json")
    return directory


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root" / publish.PAGE.parent).mkdir(parents=True)
    (tmp_path / "root" / "README.md").write_text(README, encoding="utf-8")
    return tmp_path / "root"


def test_publish_writes_table_results_page_plot_and_readme(root, tmp_path):
    output_directory = write_output(tmp_path / "output", CASES[:-1], unmeasured=[CASES[-1].name])
    (output_directory / "tuning").mkdir()
    (output_directory / "tuning" / "test-gpu.json").write_text('{"entries": []}')

    publish.publish_outputs([output_directory], root)

    assert (root / publish.TABLES_DIRECTORY / "test-gpu.json").read_text() == '{"entries": []}'
    assert len(Results.load(root / "bench/results/test-gpu-1.json").cases) == len(CASES) - 1
    assert (root / publish.PLOT).read_bytes().startswith(b"\x89PNG")
    page = (root / publish.PAGE).read_text(encoding="utf-8")
    assert all(f"| {case.name} |" in page for case in CASES)
    assert f"| {CASES[-1].name} | timed out |" in page
    lines = (root / "README.md").read_text(encoding="utf-8").splitlines()
    assert (lines[0], lines[-1]) == ("before", "after")
    assert "| The paper's copy NTM, T = 41, B = 32 | 1 ms | 4 ms, JAX | 4.00x | 2.00x |" in lines
    ntm_count = sum(case.category == "ntm" for case in CASES[:-1])
    graphed_count = sum(case.category == "ntm" and case.graphed for case in CASES[:-1])
    mean = 4 / 8 ** (1 / graphed_count)
    assert f"| `NTM` | {mean:.2f}x | 2.00x | 0.50x | 1 of {ntm_count} |" in lines


def test_plot_separates_graphed_cases(tmp_path):
    (axes,) = plot_speedups(Results.load(write_output(tmp_path, CASES[:4]) / "bench.json")).axes
    series = {
        line.get_label(): list(line.get_xdata()) for line in axes.lines if line.get_linestyle() == "None"
    }
    assert series == {"all launched from Python": [2, 2], "all in CUDA graphs": [4, 4]}


def test_publish_merges_runs_into_one_file_per_gpu(root, tmp_path):
    first = write_output(tmp_path / "first", CASES[:2], unmeasured=[CASES[2].name])
    second = write_output(tmp_path / "second", CASES[2:4], unmeasured=[CASES[0].name])
    publish.publish_outputs([first, second], root)
    publish.publish_outputs([write_output(tmp_path / "third", CASES[2:3], "Test GPU 2")], root)

    assert [(len(results.cases), results.unmeasured) for results in publish.load_published_results(root)] == [
        (4, {}),
        (1, {}),
    ]
    page = (root / publish.PAGE).read_text(encoding="utf-8")
    assert [line for line in page.splitlines() if line.startswith("## ")] == [
        "## Test GPU 1",
        "## Test GPU 2",
    ]
    assert "B = 32 | not measured |" in (root / "README.md").read_text(encoding="utf-8")


def test_publish_invalid_output_writes_nothing(root, tmp_path):
    first, second = (write_output(tmp_path / name, CASES[:1], name) for name in ("A", "B"))
    third = write_output(tmp_path / "C", CASES[1:2], "C")
    (second / "tuning").mkdir()
    (second / "tuning" / "b.json").write_text("{")
    for directories, message in [
        ([tmp_path / "absent"], "absent is not a directory"),
        ([root], "found neither bench.json nor tuning"),
        ([write_output(tmp_path / "empty", [])], r"one GPU model .* got \[\]"),
        ([first, third], r"one GPU model .* got \['A', 'C'\]"),
        ([second], "b.json is damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            publish.publish_outputs(directories, root)
    assert [path.name for path in root.rglob("*") if path.is_file()] == ["README.md"]
    assert (root / "README.md").read_text(encoding="utf-8") == README


def test_committed_pages_match_committed_results():
    all_results = publish.load_published_results(publish.ROOT)
    assert (publish.ROOT / publish.PAGE).read_text(encoding="utf-8") == pages.format_results_page(all_results)
    readme = (publish.ROOT / "README.md").read_text(encoding="utf-8")
    sections = [pages.format_readme_section(results) for results in all_results] or [""]
    assert readme in [replace_between_markers(readme, *pages.README_MARKERS, text) for text in sections]
