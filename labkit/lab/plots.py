"""One look for every figure and table, and the few kinds of figure that the notebooks share."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import polars as pl
import seaborn as sns
from matplotlib import pyplot as plt
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from labkit.lab.claims import Row
from labkit.lab.stats import Interval
from labkit.lab.verdicts import MEANINGS
from labkit.paths import StrPath, replacing

PALETTE = sns.color_palette("colorblind")
_PLAIN_TEXT: dict[Any, Any] = {"text.parse_math": False}  # a $ is a dollar
VERDICTS: dict[str, dict[str, Any]] = {
    "supported": {"color": PALETTE[0], "marker": "o"},
    "contradicted": {"color": PALETTE[3], "marker": "X"},
    "inconclusive": {"color": PALETTE[7], "marker": "s"},
    "premise not met": {"color": PALETTE[1], "marker": "D", "fillstyle": "none"},
    "not run": {"color": "0.3", "marker": "_"},
}
_PREMISES = "A method's premises are what must be true for it to be able to help."
_ROLE_COLUMNS = {
    "control": (0.7, ("Controls", "Does the method work in a\nworld that was built for it?")),
    "replication": (0.9, ("Replications", "Does it work on real logs, or on\ntasks not built for it?")),
}


@contextmanager
def _dollars_are_text() -> Iterator[None]:
    """For a figure that is drawn outside a run, which would have set the theme."""
    with plt.rc_context(_PLAIN_TEXT):
        yield


def use_theme() -> None:
    text = _PLAIN_TEXT | {"axes.titlelocation": "left", "legend.fontsize": 9}
    size = {"figure.figsize": (7.5, 4), "figure.dpi": 90, "figure.constrained_layout.use": True}
    sns.set_theme(style="whitegrid", palette=PALETTE, font_scale=0.9, rc=text | size | {"grid.color": "0.92"})
    pl.Config(
        tbl_rows=40,
        tbl_cols=20,
        fmt_str_lengths=10_000,
        fmt_table_cell_list_len=100,
        tbl_hide_dataframe_shape=True,
        tbl_hide_column_data_types=True,
    )


@_dollars_are_text()
def save(figure: Figure, path: StrPath) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110, metadata={"Software": None})


@_dollars_are_text()
def intervals(rows: Mapping[str, Interval], label: str, *, zero: bool = True, ax: Axes | None = None) -> Axes:
    """A point and its 95% interval for each row."""
    ax = ax or plt.subplots(figsize=(7.5, 1.1 + 0.33 * len(rows)))[1]
    ax.hlines(range(len(rows)), [row.low for row in rows.values()], [row.high for row in rows.values()])
    ax.plot([row.estimate for row in rows.values()], range(len(rows)), "o")
    for y in (y for y, row in enumerate(rows.values()) if math.isnan(row.estimate)):
        ax.text(0.5, y, "no value", color="0.4", ha="center", va="center", transform=ax.get_yaxis_transform())
    if zero:
        ax.axvline(0, color="0.3", linewidth=1)
    ax.set(yticks=range(len(rows)), yticklabels=list(rows), xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    return ax


@_dollars_are_text()
def curve(ax: Axes, points: Mapping[float, Interval], label: str, **style: object) -> None:
    """A line with its 95% band."""
    xs, ys = list(points), list(points.values())
    [line] = ax.plot(xs, [y.estimate for y in ys], label=label, **{"marker": "o", "markersize": 4} | style)  # type: ignore[arg-type]
    ax.fill_between(
        xs, [y.low for y in ys], [y.high for y in ys], color=line.get_color(), alpha=0.12, linewidth=0
    )


def leads(ax: Axes, curves: Mapping[str, Mapping[float, Interval]]) -> None:
    """A method's lead along a dial: a `curve` for each name, against the line of no lead."""
    for (name, points), marker in zip(curves.items(), cycle("os^vDx")):
        curve(ax, points, name, marker=marker)
    ax.axhline(0, color="0.3", linewidth=1)
    ax.legend()


@_dollars_are_text()
def verdict_legend(figure: Figure, title: str) -> None:
    marks = [Line2D([], [], label=verdict, linestyle="", **style) for verdict, style in VERDICTS.items()]
    figure.legend(handles=marks, loc="outside lower center", ncols=len(marks), title=title)


def ledger(rows: Sequence[Row]) -> Figure:
    """A line for each claim, with a mark for each measurement under its role."""
    use_theme()
    figure = Figure(figsize=(11.5, 1))
    ax, y = figure.subplots(), 0.0
    for paper in dict.fromkeys(row["paper"] for row in rows):
        ax.axhline(y + 0.1, color="0.75", linewidth=0.8)
        ax.text(0, y + 0.85, paper or "Your own claims", weight="bold", va="center", size=10)
        y += 1.35
        for claim, statement in {
            row["id"]: row["statement"] for row in rows if row["paper"] == paper
        }.items():
            lines = textwrap.wrap(statement, 92) or [""]
            middle, y = y + 0.4 * len(lines) + 0.1, y + 0.8 * len(lines) + 0.2
            ax.text(0, middle, claim, va="center", size=8.5, color="0.35")
            ax.text(0.05, middle, "\n".join(lines), va="center", size=8.5)
            for role, (x, _) in _ROLE_COLUMNS.items():
                own = [
                    r
                    for r in rows
                    if r["id"] == claim and (r["role"] or "replication") == role and r["scale"]
                ]
                for n, row in enumerate(own):
                    ax.plot(
                        x + 0.022 * (n - (len(own) - 1) / 2), middle, markersize=7, **VERDICTS[row["verdict"]]
                    )
    for x, heading in _ROLE_COLUMNS.values():
        ax.axvspan(x - 0.095, x + 0.095, color="0.95", zorder=0, linewidth=0)
        ax.text(x, -2.75, heading[0], ha="center", va="center", weight="bold", size=10)
        ax.text(x, -2.2, heading[1], ha="center", va="top", size=8.5)
    ax.text(0, -2.75, "What each paper claims, and what the lab found", va="center", weight="bold", size=12)
    ax.text(
        0,
        -2.2,
        "Each mark is one measurement. An empty place means that none has been made.",
        va="top",
        size=8.5,
    )
    ax.set(xlim=(-0.005, 1), ylim=(y + 0.2, -3.4))
    ax.set_axis_off()
    shown = {row["verdict"] for row in rows if row["scale"]} | {"supported", "contradicted"}
    marks = [
        Line2D([], [], linestyle="", label=f"{v}: {MEANINGS[v]}", **VERDICTS[v])
        for v in VERDICTS
        if v in shown
    ]
    figure.legend(handles=marks, loc="outside lower left", frameon=False, title=_PREMISES, alignment="left")
    figure.set_figheight(1.9 + 0.2 * y)
    return figure


@_dollars_are_text()
def log_x(ax: Axes, label: str, ticks: Sequence[float] = ()) -> None:
    """A logarithmic x axis in plain numbers."""
    ax.set(xscale="log", xlabel=label)
    ax.xaxis.set_major_locator(ticker.FixedLocator(ticks) if ticks else ticker.LogLocator(subs=(1, 3)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())


@_dollars_are_text()
def heat_map(frame: pl.DataFrame, rows: str, columns: str, value: str, label: str) -> Axes:
    """The mean of a value from 0 to 1, shown as a percentage."""
    grid = frame.pivot(columns, index=rows, values=value, aggregate_function="mean")
    cells, names = 100 * grid.drop(rows).to_numpy(), grid.columns[1:]
    _, ax = plt.subplots(
        figsize=(min(12, 4.5 + 0.5 * len(names)), 1.2 + 0.05 * max(map(len, names)) + 0.3 * len(grid))
    )
    ticks = {"xticklabels": names, "yticklabels": [textwrap.fill(str(name), 64) for name in grid[rows]]}
    sns.heatmap(
        cells,
        vmin=0,
        vmax=100,
        cmap="cividis",
        annot=True,
        fmt=".0f",
        cbar_kws={"label": label},
        ax=ax,
        **ticks,
    )
    plt.setp(ax.get_xticklabels(), rotation=35, ha="right", rotation_mode="anchor")
    plt.setp(ax.get_yticklabels(), rotation=0)
    ax.grid(False)
    return ax
