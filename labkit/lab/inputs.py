"""A run's parameters, as the kernel's variables hold them."""

import html
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from labkit.lab import kernel, parameters
from labkit.lab.settings import OPERATIONAL, Config, Settings, show


class Inputs:
    def __init__(
        self,
        name: str,
        namespace: Mapping[str, Any],
        scales: Mapping[str, Mapping[str, Any]] | None,
        notebook: Path | None,
    ) -> None:
        if not (config := Config.find(name, notebook) if scales is None else Config(Settings, scales)):
            raise ValueError(f"There is no configs/{name}/settings.py. Add one, or pass the scales to Run.")
        if "scale" not in namespace:
            raise kernel.Stopped("Run the parameters cell first. It must set `scale`.")
        known = [*config.schema, *(key for preset in (scales or {}).values() for key in preset)]
        own = kernel.declared_in(namespace, known, strict=scales is None)
        self.config = config.declaring([*known, *own])
        # A notebook that declares its own parameters may use another setting's name for something else.
        self._names = list(self.config.schema) if scales is None else [*own, "scale"]
        self._namespace, self._is_watched = namespace, scales is None
        self._seen = deepcopy(self._read())
        self._given = parameters.check(self._seen, self.config.schema | own)

    def resolve(self, *, quick: bool = False) -> Settings:
        return self.config.resolve(self._given | ({"scale": "smoke"} if quick else {}))

    def refuse_if_stale(self) -> None:
        if not self._is_watched:
            return
        now = self._read()
        if changed := [name for name in now | self._seen if not _same(now.get(name), self._seen.get(name))]:
            raise kernel.Stopped(
                f"The parameter {changed[0]} has changed since the set-up cell ran. Run that cell again (it "
                "has `run = Run(...)`), and then the cells that use it. "
                "If it is a variable of your own, give it another name."
            )

    def as_html(self, settings: Settings) -> str:
        """The parameters cell's settings, and the others folded away."""
        rows: dict[bool, list[str]] = {True: [], False: []}
        for name, _, about in self.config.help():
            if name not in OPERATIONAL:
                texts = map(html.escape, (name, show(getattr(settings, name)), about))
                cells = "".join(f"<td style='text-align: left'>{text}</td>" for text in texts)
                rows[name in self._seen].append(f"<tr>{cells}</tr>")
        tables = [f"<table class='tex2jax_ignore'>{''.join(rows[is_given])}</table>" for is_given in rows]
        return "<b>Settings in force</b>{}<details><summary>The others</summary>{}</details>".format(*tables)

    def _read(self) -> dict[str, Any]:
        return {name: self._namespace[name] for name in self._names if name in self._namespace}


def _same(now: Any, then: Any) -> bool:
    return isinstance(now, str | int | float | list | tuple | range | dict | Path | None) and now == then
