"""Draw a result of benchmarks.speed.

python -m benchmarks.speed.chart result.json chart.png [--title TEXT] [--subtitle TEXT]
"""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import argument_parser
from skerry.progress import counted

OURS, THEIRS = "#0b6fb8", ("#a3acb6", "#d95f02", "#1b9e77", "#8e5bb5")
INK, FAINT = "#24292f", "#57606a"


def draw(result: dict, title: str | None = None, subtitle: str | None = None) -> Figure:
    """Rates differ tenfold between workloads, so each group of bars is scaled to its own fastest."""
    rows, peers = list(result["rows"].values()), list(result["geometric_means"])
    names, height = ["Skerry", *peers], 0.8 / (1 + len(peers))
    figure = Figure(figsize=(8, 1.2 + len(rows) * (0.12 + 0.17 * len(names))), dpi=180, layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.15)
    axes = figure.subplots()
    for place, row in enumerate(rows):
        entrants = {"Skerry": row} | row["peers"]
        fastest = max(entrant["tokens_per_second"] for entrant in entrants.values())
        for name, entrant in entrants.items():
            index, rate = names.index(name), entrant["tokens_per_second"]
            colour, y = THEIRS[(index - 1) % len(THEIRS)] if index else OURS, place + (index + 0.5) * height - 0.4
            axes.barh(y, rate / fastest, 0.9 * height, color=colour, label=name)
            figures = f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"
            weight = "normal" if index else "bold"
            axes.text(rate / fastest + 0.008, y, figures, va="center_baseline", size=8.5, color=INK, weight=weight)
            if index:
                ratio = f"{entrant['ratio']:.1f}\N{MULTIPLICATION SIGN}"
                axes.text(1.17, y, ratio, ha="right", va="center_baseline", size=8.5, color=FAINT)
    if peers:
        axes.text(1.17, -0.52, "Skerry's ratio", ha="right", size=8.5, color=FAINT)
    axes.set_yticks(range(len(rows)), [row["title"].replace(", ", ",\n") for row in rows], size=9.5, color=INK)
    axes.set(xlim=(0, 1.18), ylim=(len(rows) - 0.5, -0.75), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    bars = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    means = [
        f"{name} (geometric mean {mean:.1f}\N{MULTIPLICATION SIGN})" for name, mean in result["geometric_means"].items()
    ]
    labels = ["Skerry", *means]
    figure.legend(map(bars.get, names), labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    subtitle = subtitle or f"{result['model']}, {counted(result['threads'], 'thread')}, {result['instruction_set']}"
    axes.set_title(title or "Tokens a second", loc="left", pad=20, size=13, weight="bold", color=INK, parse_math=False)
    axes.annotate(subtitle, (0, 1), (0, 5), "axes fraction", "offset points", size=9.5, color=FAINT, parse_math=False)
    return figure


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--title")
    parser.add_argument("--subtitle")
    arguments = parser.parse_args()
    draw(json.loads(arguments.result.read_text()), arguments.title, arguments.subtitle).savefig(arguments.chart)


if __name__ == "__main__":
    main()
