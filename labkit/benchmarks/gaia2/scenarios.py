"""Find GAIA2's scenarios: JSON files, or the published Parquet files, which have one in each `data` cell."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from labkit.engine.requests import digest
from labkit.paths import StrPath, reading

SPLITS = ("Execution", "Search", "Adaptability", "Time")  # those that POrchestra reports


@dataclass(frozen=True)
class Scenario:
    """Its text is read again when it is played, as a published one has megabytes of apps."""

    id: str
    split: str
    path: Path
    row: int
    digest: str
    has_files: bool

    @property
    def text(self) -> str:
        if self.path.suffix.lower() == ".json":
            return self.path.read_text("utf-8-sig")
        return pl.scan_parquet(self.path, glob=False).select("data").slice(self.row, 1).collect().item()


def read_scenarios(path: StrPath) -> list[Scenario]:
    """Those of the four splits, each once. A scenario's split is in its tags, or is the name of a folder."""
    top = Path(path).expanduser()
    found: dict[tuple[str, str], Scenario] = {}
    for file in sorted(top.rglob("*")) if top.is_dir() else [top]:
        hidden = any(
            part.startswith(".") or part == "demo_filesystem" for part in file.relative_to(top).parts
        )
        if file.suffix.lower() in (".json", ".parquet") and not hidden:
            with reading(file):
                for scenario in _read_file(file):
                    found.setdefault((scenario.split, scenario.id), scenario)
    if not found:
        raise ValueError(
            f"{top} has no GAIA2 scenario that is tagged, or in a folder named, one of {SPLITS}."
        )
    return sorted(found.values(), key=lambda scenario: (SPLITS.index(scenario.split), scenario.id))


def _read_file(file: Path) -> Iterator[Scenario]:
    is_json = file.suffix.lower() == ".json"
    texts = [file.read_text("utf-8-sig")] if is_json else pl.read_parquet(file, glob=False)["data"]
    for row, text in enumerate(texts):
        content = json.loads(text)
        if not isinstance(content, dict) or "events" not in content:
            continue  # some other JSON, such as a data set's description
        definition = content["metadata"]["definition"]
        labels = [*(definition.get("tags") or ()), definition.get("config") or "", *file.parts[-2:-4:-1]]
        if split := next((label.title() for label in labels if label.title() in SPLITS), ""):
            has_files = any("File" in (app.get("class_name") or app["name"]) for app in content["apps"])
            yield Scenario(definition["scenario_id"], split, file, row, digest(text), has_files)
