"""Controls that cannot hang a headless run, and that show text from models and users only as text.

They avoid `interact` and `Output`, which wait on the front end: a view is drawn into plain widgets.
"""

import html
import inspect
import io
from collections.abc import Callable
from typing import Any

import ipywidgets
import polars as pl
from IPython.display import Markdown
from matplotlib import pyplot as plt
from matplotlib.figure import Figure


def explore(view: Callable[..., Any], **controls: ipywidgets.Widget) -> ipywidgets.VBox:
    """Show `view(**values)`, again whenever a control moves. It returns text, frames or figures."""
    shown = ipywidgets.VBox()

    def draw(change: object = None) -> None:
        try:
            result = view(**{name: control.value for name, control in controls.items()})
        except ValueError as error:
            result = str(error)
        except Exception as error:
            if change is None:  # the cell itself is running, and should fail
                raise
            result = f"{type(error).__name__}: {error}"  # a callback's exception would vanish into the log
        old, shown.children = (
            shown.children,
            [_render(part) for part in (result if isinstance(result, tuple) else [result])],
        )
        for widget in old:
            widget.close()

    for name, control in controls.items():
        control.description = control.description or name.replace("_", " ")
        control.style.description_width = "initial"
        control.observe(draw, names="value")
    draw()
    return ipywidgets.VBox([*controls.values(), shown])


def transcripts(records: pl.DataFrame) -> ipywidgets.VBox:
    """Page through rollouts, of every status or of one."""

    def view(status: str, rollout: int) -> str:
        rows = records if status == "all" else records.filter(pl.col("status") == status)
        slider.max = len(rows) - 1
        return "\n".join(
            f"{name:>17}: {value}".replace("\n", "\n" + " " * 19)
            for name, value in rows.row(min(rollout, slider.max), named=True).items()
        )

    slider = ipywidgets.IntSlider(max=len(records) - 1)
    return explore(
        view, status=ipywidgets.Dropdown(options=["all", *records["status"].unique().sort()]), rollout=slider
    )


def source(*functions: Callable[..., Any]) -> Markdown:
    """The code that really runs, so that a notebook keeps no second copy of it."""
    return Markdown("```python\n" + "\n\n".join(map(inspect.getsource, functions)) + "```")


def _render(part: object) -> ipywidgets.Widget:
    if isinstance(part, Figure):
        picture = io.BytesIO()
        part.savefig(picture, format="png")
        plt.close(part)
        return ipywidgets.Image(
            value=picture.getvalue(), layout={"align_self": "flex-start", "max_width": "100%"}
        )
    return ipywidgets.HTML(
        f"<pre style='white-space: pre-wrap; line-height: 1.3'>{html.escape(str(part))}</pre>"
    )
