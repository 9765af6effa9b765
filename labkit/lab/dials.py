"""Each paper's dial, as a few curves: the method's lead as one of its premises is weakened."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path

from matplotlib.figure import Figure

from labkit.lab import plots
from labkit.lab.stats import Interval
from labkit.paths import read_document, write_document

FORMAT_VERSION = 1
Curves = Mapping[str, Mapping[float, Interval]]


def write_dial(path: Path, paper: str, finding: str, x_label: str, curves: Curves, log_x: bool) -> None:
    """A point with no finite interval is left out."""
    points = {
        name: [[x, *ends] for x, y in curve.items() if all(map(math.isfinite, ends := astuple(y)[:3]))]
        for name, curve in curves.items()
    }
    content = {"paper": paper, "finding": finding, "x_label": x_label, "log_x": log_x, "curves": points}
    write_document(path, "dial", FORMAT_VERSION, content)


def draw_dials(paths: Sequence[Path]) -> Figure:
    """A panel for each file, three to a row."""
    plots.use_theme()
    figure = Figure(figsize=(11.5, 3.3 * math.ceil(len(paths) / 3)))
    axes = figure.subplots(math.ceil(len(paths) / 3), 3, squeeze=False).ravel()
    for ax, path in zip(axes, paths, strict=False):
        dial = read_document(path, "dial", FORMAT_VERSION)
        curves = {
            name: {x: Interval(y, low, high, 0) for x, y, low, high in points}
            for name, points in dial["curves"].items()
        }
        plots.leads(ax, curves)
        ax.set(xlabel=dial["x_label"], ylabel="lead (points)")
        ax.set_title(f"{dial['paper']}\n{textwrap.fill(dial['finding'], 46)}", size=10)
        if dial["log_x"]:
            plots.log_x(ax, dial["x_label"], sorted({x for points in curves.values() for x in points}))
    for ax in axes[len(paths) :]:
        ax.set_axis_off()
    return figure
