"""Charts as inline SVG. Their text stays text, and the page's style sheet colours it."""

import io
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedids.reports import wording

KIND_COLOURS = {
    "local": "#d98324",
    "federated": "#2f7de1",
    "personalised": "#1aa179",
    "centralised": "#8a8fa3",
}
PALETTE = ("#2f7de1", "#1aa179", "#8f63e8", "#d98324", "#19a7c4", "#c7569f", "#7f9b2a", "#a9745b")
NEUTRAL = "#8a8fa3"

_WIDTH, _HEIGHT = 5.2, 2.5
_LONGEST_LABEL = 22
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedids",
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": NEUTRAL,
    "grid.alpha": 0.22,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left", "bottom")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}
# Matplotlib keeps its style in one global, and the console draws from several threads.
_DRAWING = threading.Lock()


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    legend: Mapping[str, str]


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    x: tuple[float, ...]
    y: tuple[float, ...]


@dataclass(frozen=True)
class Series:
    """A named series, with a value or None for each of a chart's labels."""

    name: str
    colour: str
    values: Sequence[float | None]


@lru_cache(maxsize=32)
def over_rounds(title: str, lines: tuple[Line, ...], *, fractions: bool = False) -> Chart:
    def draw(axes: Axes) -> None:
        for line in lines:
            style = "o-" if len(line.x) < 15 else "-"
            axes.plot(line.x, line.y, style, color=line.colour, linewidth=1.8, markersize=3, clip_on=False)
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        if fractions:
            axes.yaxis.set_major_formatter(_as_percent)
            axes.set_ylim(top=min(axes.get_ylim()[1], 1.005))
        else:
            values = [value for line in lines for value in line.y]
            counts = all(isinstance(value, int) for value in values)
            axes.yaxis.set_major_locator(MaxNLocator(6, integer=counts, steps=[1, 2, 5, 10]))
            axes.set_ylim(min(0, *values), 1.06 * max(1e-3, *values))

    return _chart(title, draw, lines if len(lines) > 1 else ())


def precision_against_recall(title: str, lines: Sequence[Line]) -> Chart:
    def draw(axes: Axes) -> None:
        # It is drawn in steps, since a straight line would claim a precision that no threshold has.
        for line in lines:
            axes.plot(line.x, line.y, color=line.colour, linewidth=1.8, drawstyle="steps-post")
        _fraction_axes(axes, "recall", "precision")

    return _chart(title, draw, lines)


def against_diagonal(title: str, x_name: str, y_name: str, cloud: Line) -> Chart:
    def draw(axes: Axes) -> None:
        axes.plot(cloud.x, cloud.y, "o", color=cloud.colour, markersize=4, alpha=0.5, markeredgewidth=0)
        ends = [min(*cloud.x, *cloud.y), max(*cloud.x, *cloud.y)]
        axes.plot(ends, ends, color=NEUTRAL, linewidth=1, linestyle="--")
        _fraction_axes(axes, x_name, y_name)

    return _chart(title, draw, ())


def dots(title: str, labels: Sequence[str], series: Sequence[Series]) -> Chart:
    """Draw fractions as dots.

    The axis need not start at zero, so values that lie close together show apart.
    """

    def draw(axes: Axes) -> None:
        for index, one in enumerate(series):
            # The series are set a little apart, since equal values are common.
            rows, values = _placed(one, 0.14 * (index - (len(series) - 1) / 2))
            axes.plot(values, rows, "o", color=one.colour, markersize=6, markeredgewidth=0, clip_on=False)
        _label_rows(axes, labels)
        axes.set_xlim(right=min(axes.get_xlim()[1], 1.0005))

    return _chart(title, draw, series, 0.7 + 0.34 * len(labels))


def bars(title: str, labels: Sequence[str], series: Sequence[Series]) -> Chart:
    def draw(axes: Axes) -> None:
        thickness = 0.76 / len(series)
        for index, one in enumerate(series):
            rows, values = _placed(one, thickness * (index - (len(series) - 1) / 2))
            axes.barh(rows, values, 0.85 * thickness, color=one.colour)
        _label_rows(axes, labels)
        axes.set_xlim(0, 1)
        axes.grid(False, axis="y")

    return _chart(title, draw, series, max(_HEIGHT, 0.5 + 0.36 * len(labels)))


def sizes(title: str, byte_counts: Mapping[str, int], colours: Sequence[str]) -> Chart:
    def draw(axes: Axes) -> None:
        drawn = axes.barh(list(byte_counts), list(byte_counts.values()), 0.6, color=colours)
        axes.bar_label(drawn, [wording.size(value) for value in byte_counts.values()], padding=5)
        axes.invert_yaxis()
        axes.set_xlim(0, 1.22 * max(1, *byte_counts.values()))
        axes.set_xticks([])
        axes.grid(False)

    return _chart(title, draw, (), 1.5)


def _placed(series: Series, offset: float) -> tuple[list[float], list[float]]:
    known = {row + offset: value for row, value in enumerate(series.values) if value is not None}
    return list(known), list(known.values())


def _label_rows(axes: Axes, labels: Sequence[str]) -> None:
    short = (name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…" for name in labels)
    axes.set_yticks(range(len(labels)), list(short))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_as_percent)


def _fraction_axes(axes: Axes, x_name: str, y_name: str) -> None:
    axes.set(xlabel=x_name, ylabel=y_name)
    axes.set_xlim(right=min(axes.get_xlim()[1], 1.01))
    axes.set_ylim(top=min(axes.get_ylim()[1], 1.01))
    axes.xaxis.set_major_formatter(_as_percent)
    axes.yaxis.set_major_formatter(_as_percent)


def _chart(
    title: str, draw: Callable[[Axes], None], legend: Sequence[Line | Series], height: float = _HEIGHT
) -> Chart:
    text = io.StringIO()
    with _DRAWING, matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((_WIDTH, height))
        draw(figure.add_subplot())
        figure.tight_layout()
        figure.set_layout_engine(None)  # with an engine, saving would draw everything twice
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    svg = text.getvalue()
    return Chart(title, Markup(svg[svg.index("<svg") :]), {entry.name: entry.colour for entry in legend})


def _as_percent(value: float, _position: float) -> str:
    return f"{round(100 * value, 4):g}%"
