"""Find notebooks, and read their parameters and plans without executing them."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import nbformat

from labkit.lab import parameters
from labkit.lab.plan import Plan
from labkit.lab.settings import Config, show
from labkit.paths import SHIPPED


def find(wanted: Sequence[str]) -> list[Path]:
    """Paths, numbers such as 01, or the names of tools. With none, every numbered notebook."""
    folder = next(
        f for f in (Path("notebooks"), Path(), SHIPPED / "notebooks") if any(f.glob("[0-9][0-9]_*.ipynb"))
    )
    numbered = sorted(folder.glob("[0-9][0-9]_*.ipynb"))
    tools = {path.stem: path for own in (SHIPPED / "notebooks", folder) for path in own.glob("tools/*.ipynb")}
    paths = []
    for name in wanted:
        matches = [path for path in numbered if name.zfill(2) in (path.name[:2], path.stem, path.name)]
        matches += [path for path in tools.values() if name.replace("-", "_") in (path.stem, path.name)]
        if not (matches := [Path(name)] if Path(name).is_file() else matches):
            known = [path.stem for path in numbered] + sorted(tools)
            raise ValueError(f"There is no notebook {name!r}. There are: {', '.join(known)}.")
        paths += matches
    return list(dict.fromkeys(paths)) or numbered


@dataclass(frozen=True)
class Notebook:
    """`declared` are the parameters in its cell. It has a `config` if it calls `Run(name, globals())`."""

    path: Path
    declared: parameters.Schema
    config: Config | None
    defaults: dict[str, Any]  # the cell's values

    @classmethod
    def read(cls, path: Path) -> Self:
        cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
        source = "\n".join(cell.source for cell in cells if "parameters" in cell.metadata.get("tags", []))
        call = re.search(r"\bRun\(\s*[\"'](.+?)[\"'],\s*globals\(\)\s*\)", "\n".join(c.source for c in cells))
        declared, config = parameters.declared(source), Config.find(call[1], path) if call else None
        return cls(path, declared, config and config.declaring(declared), parameters.literals(source))

    @property
    def schema(self) -> parameters.Schema:
        own = {name: kind for name, kind in self.declared.items() if kind is not Any}
        return self.declared | (self.config.schema if self.config else {}) | own

    def check(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values with their types, if the notebook's settings allow them."""
        checked = parameters.check(values, self.schema)
        self.plan(checked)
        return checked

    def plan(self, values: Mapping[str, Any]) -> Plan | None:
        if not self.config:
            return None
        return Plan(self.path.stem, self.config, self.config.resolve({**self.defaults, **values}))

    def help(self) -> str:
        rows = (
            self.config.help()
            if self.config
            else [(n, show(self.defaults.get(n)), "") for n in self.declared]
        )
        lines = [f"Settings of {self.path.stem}, for -p NAME VALUE, with their defaults:"]
        for name, default, about in rows:
            lines += [f"  {name} = {default}", *[f"      {about}"] * bool(about)]
        return "\n".join(lines)


def share_out(notebooks: Sequence[Notebook], values: Mapping[str, Any]) -> dict[Path, dict[str, Any]]:
    """Each notebook's own checked parameters. One that no notebook declares is an error, `out` aside."""
    known = dict.fromkeys(name for notebook in notebooks for name in notebook.schema)
    parameters.refuse_unknown([name for name in values if name != "out"], known)
    return {n.path: n.check({k: v for k, v in values.items() if k in n.schema}) for n in notebooks}


def copy_lab(folder: Path) -> list[Path]:
    """Copy the notebooks and settings that `folder` does not have yet, and return the notebooks."""
    copied = []
    patterns = "*.ipynb", "tools/*.ipynb", "configs/*/*.py", "configs/*/*.yaml"
    for source in sorted(path for pattern in patterns for path in (SHIPPED / "notebooks").glob(pattern)):
        if not (target := folder / source.relative_to(SHIPPED)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            copied.append(shutil.copyfile(source, target))
    return [path for path in copied if path.suffix == ".ipynb"]
