"""Turn the output of `make gpu-check` into the shipped tuning table, the results file, docs and README."""

import argparse
import json
import re
import shutil
import sys
from pathlib import Path

from bench.gpu_check import pages
from bench.gpu_check.benchmarks import RESULTS_FILE
from bench.gpu_check.stages import ROOT, TUNING_DIRECTORY
from bench.publish import replace_between_markers
from fused_ntm.benchmark import Results
from fused_ntm.plots.speed import plot_speedups

# Relative to the checkout.
TABLES_DIRECTORY = Path("kernels/fused_ntm_kernels/gpu/rnn/tables")
RESULTS_DIRECTORY = Path("bench/results")
PAGE, PLOT = Path("docs/results/gpu.md"), Path("docs/results/gpu-speed.png")


def merge_results(paths):
    """One GPU's results, sorted by group. If several files contain a case, the last one's result is kept."""
    all_results, latest = [Results.load(path) for path in paths], Results()
    for results in all_results:
        latest.unmeasured.update(results.unmeasured)
    for results in all_results:
        for case in results.cases:
            latest.add(case, results.get_run(case))
    gpu_names = {pages.get_gpu_name(run) for run in latest.runs}
    if len(gpu_names) != 1 or any(case.device != "cuda" for case in latest.cases):
        raise ValueError(
            f"expected results from one GPU model in {', '.join(map(str, paths))}, got {sorted(gpu_names)}"
        )
    merged = Results(unmeasured=latest.unmeasured)
    for case in sorted(latest.cases, key=lambda case: (case.category, case.group)):
        merged.add(case, latest.get_run(case))
    return merged


def load_published_results(root):
    return [Results.load(path) for path in sorted((root / RESULTS_DIRECTORY).glob("*.json"))]


def _publish_results(results, root):
    readme_path = root / "README.md"
    readme = readme_path.read_text(encoding="utf-8")
    file_name = re.sub(r"[^a-z0-9]+", "-", pages.get_gpu_name(results.runs[0]).lower()).strip("-")
    results_path = root / RESULTS_DIRECTORY / f"{file_name}.json"
    readme = replace_between_markers(readme, *pages.README_MARKERS, pages.format_readme_section(results))
    plot_speedups(results).savefig(root / PLOT, dpi=120)
    results.save(results_path)
    (root / PAGE).write_text(pages.format_results_page(load_published_results(root)), encoding="utf-8")
    readme_path.write_text(readme, encoding="utf-8")
    return [results_path, root / PAGE, root / PLOT, readme_path]


def publish_outputs(output_directories, root=ROOT):
    """Returns the paths that it wrote. ``output_directories`` may each hold some stages of one check."""
    for directory in output_directories:
        if not directory.is_dir():
            raise ValueError(f"{directory} is not a directory")
    table_paths = [
        path for directory in output_directories for path in directory.glob(f"{TUNING_DIRECTORY}/*.json")
    ]
    results_paths = [path for directory in output_directories for path in directory.glob(RESULTS_FILE)]
    if not table_paths and not results_paths:
        names = ", ".join(map(str, output_directories))
        raise ValueError(f"found neither {RESULTS_FILE} nor {TUNING_DIRECTORY}/*.json in {names}")
    for path in table_paths:
        try:
            json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"the tuning table {path} is damaged: {error}") from error

    written_paths = _publish_results(merge_results(results_paths), root) if results_paths else []
    for path in table_paths:
        (root / TABLES_DIRECTORY).mkdir(parents=True, exist_ok=True)
        written_paths.append(shutil.copyfile(path, root / TABLES_DIRECTORY / path.name))
    return written_paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="gpu-publish", description=__doc__)
    parser.add_argument("output_directories", type=Path, nargs="+")
    try:
        print("\n".join(f"wrote {path}" for path in publish_outputs(parser.parse_args().output_directories)))
    except ValueError as error:
        sys.exit(f"gpu-publish: {error}")
