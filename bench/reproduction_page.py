"""The tables and the plot of docs/reproduction.md, from the runs that `bench.reproduce` stored."""

from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "reproduction.md"
START, END = "<!-- results: written by `python -m bench.reproduce` -->\n", "<!-- end of results -->"
DEFAULT = ("ntm-lstm", "fast")

# For each task: the most sequences and seconds, then (title, measure, sizes, limit) for each figure.
TARGETS = {
    "copy": (
        10_000,
        15,
        [
            ("cost at length 20", "cost_bits", {"length": 20}, 0.1),
            ("wrong bits at 20", "wrong_bits", {"length": 20}, 0.1),
            ("at 50", "wrong_bits", {"length": 50}, 1),
            ("at 120", "wrong_bits", {"length": 120}, 10),
        ],
    ),
    "repeat-copy": (
        75_000,
        120,
        [
            ("cost", "range_cost_bits", None, 1),
            ("cost at 10 × 10", "cost_bits", {"length": 10, "repeats": 10}, None),
            ("wrong copied bits at 20 × 10", "wrong_copied_bits", {"length": 20, "repeats": 10}, 16),
            ("at 10 × 20", "wrong_copied_bits", {"length": 10, "repeats": 20}, None),
        ],
    ),
    "recall": (
        22_000,
        60,
        [
            ("cost", "range_cost_bits", None, 0.2),
            ("cost at 6 items", "cost_bits", {"items": 6}, 0.2),
            ("at 12", "cost_bits", {"items": 12}, 1),
            ("at 20", "cost_bits", {"items": 20}, None),
        ],
    ),
    "ngrams": (None, 300, [("above the optimum", "excess_bits", {"length": 200}, 1.4)]),
    "sort": (
        500_000,
        900,
        [("cost", "cost_bits", {"items": 20}, 17), ("wrong bits", "wrong_bits", {"items": 20}, None)],
    ),
}
PUBLISHED = {  # cost in bits at a count of sequences, read from the paper's plots
    "copy": {"ntm-lstm": "0 at 25k", "ntm-feedforward": "0.03 at 55k", "lstm": "0.5 at 1M"},
    "repeat-copy": {
        "ntm-lstm": "under 1 at 155k",
        "ntm-feedforward": "under 1 at 205k",
        "lstm": "under 1 at 205k",
    },
    "recall": {"ntm-lstm": "0.88 at 95k", "ntm-feedforward": "0.22 at 45k", "lstm": "0.74 at 1M"},
    "ngrams": {"ntm-lstm": "1.9 above at 75k", "ntm-feedforward": "1.4 above at 65k", "lstm": "3.9 above"},
    "sort": {"ntm-lstm": "17.4 at 1M", "ntm-feedforward": "19.8 at 1M", "lstm": "56 at 1M"},
}


def format_table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def get_metric(run, measure, sizes):
    return run[measure] if sizes is None else next(s[measure] for s in run["scores"] if s["sizes"] == sizes)


def describe_ending(run):
    restarts = f", attempt {run['restarts'] + 1}" if run.get("restarts") else ""
    return ("solved" if run["solved"] else "budget") + restarts


def format_seeds_section(task, runs):
    most_sequences, most_seconds, figures = TARGETS[task]
    limits = [most_sequences, most_seconds, *(limit for *_, limit in figures)]
    rows, met = (
        [["target", "", *("" if limit is None else f"≤ {format_number(limit)}" for limit in limits)]],
        0,
    )
    for run in runs:
        values = [run["sequences"], run["cpu_seconds"], *(get_metric(run, *entry[1:3]) for entry in figures)]
        missed = [limit is not None and not value <= limit for value, limit in zip(values, limits)]
        cells = [
            f"**{format_number(value)}**" if miss else format_number(value)
            for value, miss in zip(values, missed)
        ]
        rows.append([str(run["seed"]), describe_ending(run), *cells])
        met += not any(missed)
    header = ["Seed", "Ended", "sequences", "CPU s", *(title for title, *_ in figures)]
    return (
        f"### {task}\n\n`fused-ntm train {task} --seed N`: {met} of the {len(runs)} seeds run meet every "
        f"target. The paper's LSTM NTM: {PUBLISHED[task]['ntm-lstm']}; its feedforward NTM: "
        f"{PUBLISHED[task]['ntm-feedforward']}.\n\n{format_table(header, rows)}"
    )


def format_others_section(runs):
    rows = []
    for run in sorted(runs, key=lambda run: list(TARGETS).index(run["task"])):
        excess = run["scores"][0]["excess_bits"]
        options = f"--model {run['model']} --preset {run['preset']} --sequences {run['budget']}"
        rows.append(
            [
                f"`{run['task']} {options}`",
                describe_ending(run),
                format_number(run["sequences"]),
                format_number(run["cpu_seconds"]),
                format_number(run["range_cost_bits"]) if excess is None else f"{format_number(excess)} above",
                PUBLISHED[run["task"]][run["model"]],
            ]
        )
    header = ["`fused-ntm train …`", "Ended", "sequences", "CPU s", "cost", "The paper's cost"]
    return f"### Other models and the `paper` preset\n\n{format_table(header, rows)}"


def plot_curves(by_task):
    picture = Figure(figsize=(2.6 * len(by_task), 2.9), layout="constrained")
    panels = picture.subplots(1, len(by_task), squeeze=False)[0]
    for axes, (task, runs) in zip(panels, by_task.items()):
        for run in runs:
            sequences, costs = zip(*run["curve"])
            axes.plot([count / 1000 for count in sequences], costs, linewidth=1, label=f"seed {run['seed']}")
        axes.set(title=task, xlabel="thousand sequences", yscale="linear" if task == "ngrams" else "log")
        axes.grid(alpha=0.3)
        if axes.get_yscale() == "log":
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if task == "sort":  # which spans less than two decades
            axes.set_yticks([20, 50, 100])
    panels[0].set_ylabel("cost (bits per sequence)")
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return picture


def publish_page(runs):
    defaults = [run for run in runs if (run["model"], run["preset"]) == DEFAULT]
    by_task = {task: found for task in TARGETS if (found := [run for run in defaults if run["task"] == task])}
    sections = [f"Measured on: {', '.join(sorted({run['processor'] for run in runs}))}.\n"]
    sections += [format_seeds_section(task, found) for task, found in by_task.items()]
    sections += [format_others_section([run for run in runs if run not in defaults])]
    before, rest = PAGE.read_text(encoding="utf-8").split(START)
    PAGE.write_text("\n".join([before + START, *sections, END + rest.split(END)[1]]), encoding="utf-8")
    plot_curves(by_task).savefig(PAGE.with_suffix(".png"), dpi=90)
