"""What the capstone needs of a world: tasks, Workers, a Director, and the material for each method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from labkit.delegation import Asking
from labkit.library import Skill
from labkit.oversight.reviews import Reviewer
from labkit.selfplay.director import Director
from labkit.selfplay.loop import Method
from labkit.selfplay.workers import Workers
from labkit.tasks import Task


@dataclass(frozen=True)
class Bench:
    """One seed's world. `learning` has the arguments of `Policy`, and `size` the cycles and pairs.

    `log()` is a routing log of the Workers' models, whose modes are roles. `first_cards(retrieves)` has RASI
    write cards, with its corpus or without. `faults(plan)` gives the comments that a plan deserves.
    """

    training: Sequence[Task]
    tests: Sequence[Task]
    workers: Workers
    director: Director
    method: Method
    learning: Mapping[str, Any]
    size: Mapping[str, int]
    log: Callable[[], pl.DataFrame]
    first_cards: Callable[[bool], list[Skill]]
    built_in_cards: list[Skill]
    ask: Asking
    reviewer: Reviewer
    faults: Callable[[str], list[str]]


def query_of(task: Task) -> str:
    """The part of a task that a Worker's model reads, and is routed by."""
    return task.meta.get("query", task.prompt)
