"""A sweep's jobs as frames and a figure. They are made afresh from its folders, in the grid's order."""

import json
import logging
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure

from labkit.lab import claims, plots
from labkit.lab.sweep.jobs import Job, problem_of
from labkit.paths import replacing

log = logging.getLogger("labkit")
_MAX_HEIGHT = 60  # inches


def gather(jobs: Sequence[Job], names: Sequence[str], folder: Path) -> pl.DataFrame:
    """Each frame starts with the `job` and a `sweep_<name>` column for each varied parameter."""
    plain = {name: _is_plain([job.values[name] for job in jobs]) for name in names}
    settings = pl.DataFrame(
        {"job": [job.id for job in jobs]}
        | {f"sweep_{n}": [j.values[n] if plain[n] else json.dumps(j.values[n]) for j in jobs] for n in names}
    )
    rows: list[claims.Row] = []
    tables = defaultdict(list)
    for number, job in enumerate(jobs):
        own, problem = job.folder(folder), problem_of(job, folder)
        # What a failed job left is partial, and stays in its own folder.
        found = [] if problem else [row for f in own.glob("*/claims.json") for row in claims.read_rows(f)]
        rows += [{"job": job.id, "problem": problem or None} | row for row in found or [{}]]
        for file in () if problem else own.glob("*/records/*.parquet"):
            records = pl.scan_parquet(file, glob=False)
            tables[file.name].append(
                settings[number].lazy().join(records, how="cross", suffix="_own", maintain_order="right")
            )
    schema = {"job": pl.String, "problem": pl.String} | claims.SCHEMA
    frame = settings.join(pl.DataFrame(rows, schema), on="job", maintain_order="right")
    for name in {file.name for file in folder.glob("jobs/*/*/records/*.parquet")}:
        (folder / "records" / name).unlink(missing_ok=True)
    for name, parts in tables.items():
        try:
            with replacing(folder / "records" / name) as scratch:
                pl.concat(parts, how="diagonal_relaxed").sink_parquet(scratch)
        except pl.exceptions.PolarsError as error:
            log.warning("The jobs' %s will not stack, so each stays in its job's folder: %s", name, error)
    (folder / "claims.png").unlink(missing_ok=True)
    with replacing(folder / "claims.parquet") as scratch:
        frame.write_parquet(scratch)
    if len(measured := frame.drop_nulls("estimate")):
        labels = {job.id: job.label([n for n in names if n != "seed"] or names) for job in jobs}
        plots.save(_draw(measured, labels), folder / "claims.png")
    return frame


def _is_plain(values: Sequence[Any]) -> bool:
    kinds = {type(value) for value in values if value is not None}
    return len(kinds) == 1 and kinds <= {bool, int, float, str}


def _draw(measured: pl.DataFrame, labels: dict[str, str]) -> Figure:
    """A panel for each contrast, a row for each setting, and a mark for each of its seeds."""
    panels = measured.sort("id", maintain_order=True)
    parts = panels.partition_by("id", "evidence", "data", "contrast")
    places = {label: place for place, label in enumerate(dict.fromkeys(labels.values()))}
    columns = min(3, len(parts))
    lines = math.ceil(len(parts) / columns)
    plots.use_theme()
    height = min(_MAX_HEIGHT, lines * (1.4 + 0.2 * len(places) + 0.08 * len(labels)))
    figure = Figure(figsize=(2.5 + 4 * columns, 0.5 + height))
    axes = list(figure.subplots(lines, columns, sharey=True, squeeze=False).flat)
    for ax, part in zip(axes, parts, strict=False):
        for (label,), same in part.group_by(pl.col("job").replace_strict(labels)):
            for number, row in enumerate(same.iter_rows(named=True), 1):
                y, style = places[label] + number / (len(same) + 1) - 0.5, plots.VERDICTS[row["verdict"]]
                ax.plot([row["low"], row["high"]], [y, y], color=style["color"])
                ax.plot(row["estimate"], y, **style)
            ax.vlines(same["bound"].unique(), places[label] - 0.5, places[label] + 0.5, "0.3", linewidth=1)
        ax.locator_params("x", nbins=5)
        first = part.row(0, named=True)
        ax.set(
            title="{id}: {evidence}, {data:.30}".format(**first), xlabel=textwrap.fill(first["contrast"], 48)
        )
    for ax in axes[len(parts) :]:
        ax.remove()
    shown = {labels[job] for job in measured["job"]}
    ticks = [textwrap.fill(label + " (no result)" * (label not in shown), 40) for label in places]
    axes[0].set(yticks=range(len(places)), yticklabels=ticks, ylim=(len(places) - 0.5, -0.5))
    plots.verdict_legend(figure, "Estimate and 95% interval. A claim needs to be right of the line")
    return figure
