"""GPU results as Markdown: the README's section and the page with every case."""

from dataclasses import replace
from statistics import geometric_mean

from bench.publish import TABLE_LEGEND
from fused_ntm.benchmark import tables
from fused_ntm.benchmark.cases.base import COMPILE, EAGER, JAX, JAX_UNROLLED, TORCH, TORCHRL
from fused_ntm.benchmark.cases.gpu import HEADLINE_CASES
from fused_ntm.benchmark.results import PARITY
from fused_ntm.testing.timer import format_seconds

README_MARKERS = "<!-- GPU results: written by `make gpu-publish` -->\n", "\n<!-- end of GPU results -->"
BASELINE_LABELS = {
    TORCH: "cuDNN",
    EAGER: "eager",
    COMPILE: "`torch.compile`",
    JAX: "JAX",
    JAX_UNROLLED: "JAX",
    TORCHRL: "TorchRL",
}
PAGE_HEADER = f"""\
# GPU results

`make gpu-publish` writes this page from the files in `bench/results/`, one for each GPU model.
The `torch` baseline of `LSTM` and `GRU` is cuDNN.
{TABLE_LEGEND}"""


def get_gpu_name(run):
    return run["hardware"].partition(" with ")[0]


def _format_headlines(results):
    cases = {result.name: result for result in results.cases if result.fastest_baseline}
    title = f"Forward + backward in a CUDA graph, {get_gpu_name(results.runs[0])}"
    table = [[title, "Fused", "Fastest baseline", "Speedup", "Without graphs"]]
    for label, case in HEADLINE_CASES.items():
        graphed, ungraphed = (
            cases.get(replace(case, graphed=is_graphed).name) for is_graphed in (True, False)
        )
        if graphed is None:
            table.append([label, "not measured", "", "", ""])
            continue
        baseline = graphed.fastest_baseline
        baseline_label = BASELINE_LABELS.get(baseline, baseline)
        table.append(
            [
                label,
                format_seconds(graphed.fused_seconds),
                f"{format_seconds(graphed.timings[baseline].median)}, {baseline_label}",
                tables.format_ratio(graphed.get_speedup()),
                tables.format_ratio(ungraphed and ungraphed.get_speedup()),
            ]
        )
    return tables.format_markdown(table)


def _format_means(results):
    groups = {}
    for result in results.cases:
        if result.fastest_baseline:
            groups.setdefault(result.group.partition(",")[0], []).append(result)
    table = [
        [
            "Geometric mean over the fastest baseline",
            "In a CUDA graph",
            "Without graphs",
            "Min",
            f"Below {PARITY}x",
        ]
    ]
    for name, cases in groups.items():
        by_mode = [
            [result.get_speedup() for result in cases if result.is_graphed == is_graphed]
            for is_graphed in (True, False)
        ]
        means = [tables.format_ratio(geometric_mean(values) if values else None) for values in by_mode]
        speedups = [result.get_speedup() for result in cases]
        slower_count = sum(speedup < PARITY for speedup in speedups)
        table.append(
            [f"`{name}`", *means, tables.format_ratio(min(speedups)), f"{slower_count} of {len(cases)}"]
        )
    return tables.format_markdown(table)


def format_readme_section(results):
    note = "[GPU results](docs/results/gpu.md) has every measurement."
    if results.unmeasured:
        note += f" It also lists the {len(results.unmeasured)} that failed or did not fit in the run."
    plot = "![Speedup over the fastest baseline, for every GPU case](docs/results/gpu-speed.png)"
    return "\n\n".join([plot, _format_headlines(results), _format_means(results), note])


def format_results_page(all_results):
    sections = [
        f"## {get_gpu_name(results.runs[0])}\n\n{tables.format_report(results)}\n" for results in all_results
    ]
    return "\n".join([PAGE_HEADER, *(sections or ["No results have been published.\n"])])
