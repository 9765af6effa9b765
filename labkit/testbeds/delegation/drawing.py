"""An episode as a timeline, with a lane for the world, the orchestrator and each sub-agent."""

from itertools import pairwise

from matplotlib.axes import Axes

from labkit.delegation.calls import Call
from labkit.delegation.protocol import Report
from labkit.delegation.trace import ORCHESTRATOR, Trace, Turn


def draw_trace(trace: Trace, ax: Axes) -> None:
    """Time runs downward. A call is a circle, a message a square and a failure a cross."""
    lanes = list(dict.fromkeys(["world", ORCHESTRATOR, *(turn.speaker for turn in trace.turns)]))
    marks = [(0, minute, "D", "C1", "news") for minute, _ in trace.notifications]
    marks += [(lanes.index(turn.speaker), turn.minute, *_style(turn)) for turn in trace.turns]
    for one, other in pairwise(trace.turns):
        xs = lanes.index(one.speaker), lanes.index(other.speaker)
        ax.plot(xs, (one.minute, other.minute), color="0.75", linewidth=1)
    for lane, minute, marker, colour, label in marks:
        ax.plot(lane, minute, marker, color=colour)
        offset, align = (-7, "right") if lanes[lane] == ORCHESTRATOR else (7, "left")  # clear of the lines
        place = {"textcoords": "offset points", "ha": align, "va": "center_baseline"}
        ax.annotate(f"{label:.14}", (lane, minute), (offset, 0), size=8, parse_math=False, **place)  # type: ignore[arg-type]
    ax.set(xticks=range(len(lanes)), xticklabels=lanes, xlim=(-0.4, len(lanes) - 0.1), ylabel="minute")
    ax.yaxis.set_inverted(True)
    ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def _style(turn: Turn) -> tuple[str, str, str]:
    if turn.meant is None:
        return "X", "C3", "malformed"
    if isinstance(turn.meant, Call):
        return ("X", "C3", turn.meant.name) if turn.failed else ("o", "C0", turn.meant.name)
    return "s", "C2", (turn.meant.action if isinstance(turn.meant, Report) else turn.meant).kind
