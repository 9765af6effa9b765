"""What the oversight loop carries from one step to the next, and the records that it leaves."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import polars as pl

from labkit.oversight.games import Row
from labkit.oversight.guidance import as_text
from labkit.oversight.reviews import Review

_REVIEWS = {"step": int, "item": int, "phase": str, "status": str, "comment": str, "tokens": int}
_EXAMS = {"steps": int, "guided": bool, "measure": str, "task": str, "value": float}


@dataclass(frozen=True)
class History:
    """`versions` has each step's summary, and the guidance that the next step was given."""

    rollouts: pl.DataFrame
    reviews: pl.DataFrame
    versions: pl.DataFrame
    exams: pl.DataFrame


@dataclass
class State:
    notes: list[str] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)  # the game's own
    rollouts: list[Row] = field(default_factory=list)
    reviews: list[Row] = field(default_factory=list)
    versions: list[Row] = field(default_factory=list)
    exams: list[Row] = field(default_factory=list)

    @property
    def guidance(self) -> str:
        return as_text(self.notes)

    def log_step(self, step: int, rollouts: list[Row], reviews: list[Review], summary: Sequence[str]) -> None:
        self.versions.append({"step": step, "summary": summary, "guidance": self.guidance})
        self.reviews += map(asdict, reviews)
        self.rollouts += [{"step": step} | row for row in rollouts]

    def log_evaluation(self, done: int, evaluate: Callable[[str], list[Row]]) -> None:
        """Without the guidance and with it. While there is none, one evaluation serves for both."""
        unguided = evaluate("")
        sides = {False: unguided, True: evaluate(self.guidance) if self.guidance else unguided}
        self.exams += [{"steps": done, "guided": side} | row for side, rows in sides.items() for row in rows]

    def history(self) -> History:
        return History(
            pl.DataFrame(self.rollouts, infer_schema_length=None).fill_nan(None),
            pl.DataFrame(self.reviews, _REVIEWS),
            pl.DataFrame(self.versions, {"step": int, "summary": pl.List(pl.String), "guidance": str}),
            pl.DataFrame(self.exams, _EXAMS),
        )
