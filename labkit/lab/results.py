"""A run's folder: read it back, and keep what an earlier run left in it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from labkit.lab import claims
from labkit.paths import StrPath, read_document, reading

FORMAT_VERSION = 1
_RESULTS = ("run.json", "claims.json", "records", "figures", "recording", "recording.parquet")


@dataclass
class Results:
    """What one notebook's run has stored."""

    folder: Path

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_document(self.folder / "run.json", "run", FORMAT_VERSION)

    @property
    def claims(self) -> list[claims.Row]:
        return claims.read_rows(self.folder / "claims.json")

    @property
    def record_names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("records/*.parquet"))

    def columns(self, name: str) -> list[str]:
        with reading(path := self.folder / "records" / f"{name}.parquet"), path.open("rb") as file:
            return list(pl.read_parquet_schema(file))

    def records(self, name: str) -> pl.DataFrame:
        with reading(path := self.folder / "records" / f"{name}.parquet"):
            return pl.read_parquet(path, glob=False)


def open_run(folder: StrPath) -> dict[str, Results]:
    """Each notebook's results, from a run's folder or from one notebook's folder in it."""
    path = Path(folder).expanduser()
    files = list(path.glob("run.json")) or sorted(path.glob("*/run.json"))
    if not files:
        hint = " It is a sweep: name one folder in its jobs/." * (path / claims.SWEEP_FILE).exists()
        raise ValueError(f"There is no labkit run in {folder}.{hint}")
    found = [Results(file.parent) for file in files]
    return {results.summary["notebook"]: results for results in found}


def set_aside(folder: Path, *others: str) -> Path | None:
    """Move a run's results, and any `others`, into a new folder in its `earlier`, and return that."""
    if not any((folder / name).exists() for name in _RESULTS):
        return None
    earlier = folder / claims.EARLIER / timestamp()
    earlier.mkdir(parents=True)
    for name in (*_RESULTS, *others):
        if (folder / name).exists():
            (folder / name).rename(earlier / name)
    return earlier


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")


def describe_sources(counts: dict[str, int]) -> str:
    recorded, cached, live = (counts.get(source, 0) for source in ("recorded", "cached", "live"))
    return f"Replies and executions: {recorded:,} replayed, {cached:,} from your cache, {live:,} run live."
