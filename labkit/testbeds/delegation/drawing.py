"""Episodes as swim lanes, with what was said beside each mark, and a widget to choose among them."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets
import polars as pl
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from labkit.delegation.calls import Call
from labkit.delegation.trace import ORCHESTRATOR, Trace, Turn
from labkit.lab import widgets
from labkit.tasks.prompting import shorten

_WIDTH, _LINE, _LANE = 6.0, 0.155, 0.19  # inches: of a panel, a line of text and a lane
_CHARS_AN_INCH, _MAX_CHARS = 14.5, 900


def draw_traces(traces: Mapping[str, Trace]) -> Figure:
    """Side by side. A tool call is a circle, a message a square, news a diamond and a failure a cross."""
    figure, [axes] = plt.subplots(1, len(traces), squeeze=False, layout="constrained")
    lines = max(_draw(trace, name, ax) for (name, trace), ax in zip(traces.items(), axes, strict=True))
    for ax in axes:
        ax.set(ylim=(lines, -1))
    goal = _wrap(f"Goal: {next(iter(traces.values())).goal}", 12 * _WIDTH * len(traces))
    figure.suptitle("\n".join(goal), x=0.01, ha="left", size=10, parse_math=False)
    figure.set_size_inches(_WIDTH * len(traces), 1.5 + 0.2 * len(goal) + _LINE * lines)
    return figure


def explore_episodes(
    records: pl.DataFrame, trace_of: Callable[[str, str], Trace], left: str, right: str
) -> ipywidgets.VBox:
    """`records` has a `task`, a `method` and a `score`, and `trace_of` takes the first two.

    It opens on an episode that the two methods ended differently, if there is one.
    """

    def view(left: str, right: str, only_where_they_differ: bool, episode: int) -> tuple[str, Figure]:
        differing = differing_tasks(records, left, right)
        every = records["task"].unique(maintain_order=True).to_list()
        tasks = differing if only_where_they_differ and differing else every
        slider.max = len(tasks) - 1
        task = tasks[min(episode, slider.max)]
        figure = draw_traces({method: trace_of(task, method) for method in (left, right)})
        return f"{task}. They differ on {len(differing)} of {len(every)} episodes.", figure

    methods, slider = records["method"].unique(maintain_order=True).to_list(), ipywidgets.IntSlider()
    return widgets.explore(
        view,
        left=ipywidgets.Dropdown(options=methods, value=left),
        right=ipywidgets.Dropdown(options=methods, value=right),
        only_where_they_differ=ipywidgets.Checkbox(True),
        episode=slider,
    )


def differing_tasks(records: pl.DataFrame, one: str, other: str) -> list[str]:
    """Those with unequal scores. With no judge, those with unequal answers."""
    judged = records["score"].null_count() < len(records) or "answer" not in records.columns
    by_task = records.filter(pl.col("method").is_in([one, other])).group_by("task", maintain_order=True)
    return by_task.agg(n=pl.n_unique("score" if judged else "answer")).filter(n=2)["task"].to_list()


def _draw(trace: Trace, name: str, ax: Axes) -> int:
    """One panel, and the lines of text in it. Its x axis is in inches."""
    lanes = list(dict.fromkeys(["world", ORCHESTRATOR, *(turn.speaker for turn in trace.turns)]))
    margin = _LANE * len(lanes)
    room = (_WIDTH - 0.7 - margin) * _CHARS_AN_INCH
    plain: dict[str, Any] = {
        "size": 8.5,
        "va": "top",
        "parse_math": False,
        "linespacing": 1.3,
        "in_layout": False,
    }
    line, path, minutes = 0, [], {}
    for event in trace.timeline:
        if isinstance(event, Turn):
            minute, x, text = event.minute, _LANE * lanes.index(event.speaker), str(event)
            marker, colour = _style(event)
            path.append((x, line))
        else:
            (minute, text), x, marker, colour = event, 0, "D", "C1"
            text = f"News: {text}"
        wrapped = _wrap(text, room)
        ax.plot([x, margin], [line, line], ":", color="0.8", linewidth=0.8)
        ax.plot(x, line, marker, color=colour, markersize=5.5, zorder=3)
        ax.text(margin, line - 0.4, "\n".join(wrapped), color="C3" if marker == "X" else "0.15", **plain)
        minutes[line] = f"{round(minute, 2):g}"
        line += len(wrapped)
    ax.plot([x for x, _ in path], [y for _, y in path], color="0.7", linewidth=1)
    ending = _wrap(trace.ending, (_WIDTH - 0.7) * 12)
    ax.text(0, line + 0.2, "\n".join(ending), weight="bold", **plain)
    ax.set_title(name, loc="center", weight="bold")
    ax.set(xlim=(-0.12, _WIDTH - 0.7), ylabel="minute")
    ax.set_yticks(list(minutes), list(minutes.values()), size=7)
    ax.set_xticks([_LANE * n for n in range(len(lanes))], lanes, rotation=90, size=8)
    ax.tick_params(labeltop=True, labelbottom=False)
    ax.grid(False)
    return line + len(ending) + 1


def _wrap(text: str, width: float) -> list[str]:
    return textwrap.wrap(shorten(text, _MAX_CHARS), max(20, int(width))) or ["(nothing)"]


def _style(turn: Turn) -> tuple[str, str]:
    if turn.failed:
        return "X", "C3"
    return ("o", "C0") if isinstance(turn.meant, Call) else ("s", "C2")
