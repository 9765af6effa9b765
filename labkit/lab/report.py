"""A run as one HTML page that needs no other file, and runs no script."""

import base64
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import polars as pl

from labkit.lab import claims
from labkit.lab.results import Results, describe_sources, open_run
from labkit.paths import StrPath, replacing

SHOWN = 100  # of a record's failures, and of its other rollouts
_TEXTS = ("prompt", "query", "transcript", "said", "reply", "result", "answer")


def write_report(run: StrPath, path: Path, *, shown: int = SHOWN) -> None:
    sections = [_section(name, results, shown) for name, results in open_run(run).items()]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    with replacing(path) as scratch:
        scratch.write_text(template.render(sections=sections, numbers=claims.format_numbers), "utf-8")


def _section(name: str, results: Results, shown: int) -> dict[str, Any]:
    pictures = sorted(results.folder.glob("figures/*.png"), key=lambda path: path.stat().st_mtime)
    transcripts = (_transcripts(record, results.records(record), shown) for record in results.record_names)
    return {
        "name": name,
        "summary": results.summary,
        "sources": describe_sources(results.summary["sources"]),
        "claims": sorted(results.claims, key=lambda row: row["id"]),
        "figures": {path.stem: base64.b64encode(path.read_bytes()).decode() for path in pictures},
        "records": list(filter(None, transcripts)),
    }


def _transcripts(name: str, records: pl.DataFrame, shown: int) -> dict[str, Any] | None:
    """Rollouts at even steps through the record. A failure has a score below 1, or none."""
    texts = [column for column in _TEXTS if column in records.columns]
    if not {"reply", "transcript", "said"} & set(texts) or records.is_empty():
        return None
    failed = (pl.col("score").cast(pl.Float64) != 1).fill_null(True) if "score" in records else pl.lit(False)
    rollouts = []
    failures = records.filter(failed)
    for is_failure, part in ((True, failures), (False, records.filter(~failed))):
        count = min(shown, len(part))
        for row in part[[n * len(part) // count for n in range(count)]].iter_rows(named=True):
            known = {column: value for column, value in row.items() if value is not None}
            said = {column: known.pop(column) for column in texts if column in known}
            rollouts.append({"failed": is_failure, "texts": said, "details": known})
    return {
        "name": name,
        "total": len(records),
        "failures": len(failures),
        "rollouts": rollouts,
    }
