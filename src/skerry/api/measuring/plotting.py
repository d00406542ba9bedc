"""A chart of divergence against size."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from skerry.api.load_options import Source
from skerry.checkpoints.atomic import atomic_file, check_destination
from skerry.errors import SkerryError
from skerry.user_files import user_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_COLOURS = ("#0b6fb8", "#d95f02", "#1b9e77", "#7a7a7a", "#8e5bb5", "#b8930b")  # apart for colour-blind readers too
_MARKERS = "osD^vP"
_INK, _FAINT = "#24292f", "#57606a"
# Where a label may go, best first, as signs of its offset. Curves fall to the right, so the corners across are free.
_SIDES = ((1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1), (1, -1), (-1, 1))


class Point(NamedTuple):
    size: int  # in bytes
    divergence: float
    label: str = ""


def check_plot(out: Source, force: bool) -> Path:
    path = user_path("plot", out)
    if path.suffix.lower() not in _SUFFIXES:
        raise SkerryError(f"Cannot draw {path}: end its name with one of {', '.join(_SUFFIXES)}.")
    check_destination(path, force)
    return path


def plot_divergence(
    series: Mapping[str, Sequence[Point]], out: Source, title: str, subtitle: str = "", force: bool = False
) -> None:
    """Each named series is a line, with its name in a legend. The points of one named "" are not joined."""
    path = check_plot(out, force)
    figure = draw_divergence(series, title, subtitle)
    with atomic_file(path, 1 << 20, force) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())


def draw_divergence(series: Mapping[str, Sequence[Point]], title: str, subtitle: str = "") -> "Figure":
    from matplotlib.figure import Figure  # not pyplot, which would look for a display
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    points = [point for line in series.values() for point in line]
    unit, unit_name = (2**30, "GiB") if max(point.size for point in points) >= 2**31 else (2**20, "MiB")
    figure = Figure(figsize=(8, 5), dpi=180, layout=ConstrainedLayoutEngine(h_pad=0.12, w_pad=0.15))
    axes = figure.subplots()
    labels = []
    for index, (name, line) in enumerate(series.items()):
        colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
        places = [(point.size / unit, point.divergence) for point in sorted(line)]
        style = "-" if name else ""
        axes.plot(*zip(*places, strict=True), c=colour, marker=marker, ls=style, lw=1.8, ms=7, mec="white", label=name)
        labels += [(point.label, (point.size / unit, point.divergence), colour) for point in line if point.label]
    _frame(axes, logarithmic=min(point.divergence for point in points) > 0)
    axes.set_xlabel(f"Size ({unit_name})", color=_INK)
    axes.set_ylabel("Mean KL divergence (lower is better)", color=_INK)
    axes.set_title(title, loc="left", pad=24, size=13, weight="bold", color=_INK, parse_math=False)
    axes.text(0, 1.025, subtitle, transform=axes.transAxes, size=9.5, color=_FAINT, parse_math=False)
    if any(series):
        axes.legend(edgecolor="none", framealpha=1, loc="upper right", labelcolor=_INK)
    figure.draw_without_rendering()  # labels are placed by where things have come to lie
    _place_labels(axes, labels)
    return figure


def _frame(axes: "Axes", logarithmic: bool) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.margins(0.12)
    if logarithmic:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1e4 else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(color="#e4e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#afb8c1")
    axes.tick_params(which="both", length=0, pad=5, labelcolor=_FAINT)


def _place_labels(axes: "Axes", labels: list[tuple[str, tuple[float, float], str]]) -> None:
    """Each goes on the side of its point where it covers least: other labels, points, lines, and the frame."""
    from matplotlib.transforms import Bbox

    lines = [(line, axes.transData.transform_path(line.get_path())) for line in axes.lines]
    joined = [path for line, path in lines if line.get_linestyle() == "-"]
    spots = [axes.transData.transform(place) for line in axes.lines for place in line.get_xydata()]  # type: ignore[union-attr]
    taken = [Bbox.from_bounds(x - 6, y - 6, 12, 12) for x, y in spots]
    for label, place, colour in labels:
        options = []
        for across, up in _SIDES:
            text = axes.annotate(
                label,
                place,
                (6 * across, 5 * up),
                textcoords="offset points",
                ha=("center", "left", "right")[across],
                va=("center", "bottom", "top")[up],
                size=8.5,
                color=colour,
                parse_math=False,
                in_layout=False,
            )
            box = text.get_window_extent()
            outside = 4 - axes.bbox.count_contains(box.corners())
            crossed = sum(path.intersects_bbox(box, filled=False) for path in joined)
            options.append((3 * (outside + box.count_overlaps(taken)) + crossed, text))
            text.remove()
        best = axes.add_artist(min(options, key=lambda option: option[0])[1])
        taken.append(best.get_window_extent())
