"""Seed problems and held-out questions for both games: programs of the form `x*a+b`."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from labkit.engine.requests import digest
from labkit.oversight.problems import KINDS, Problem
from labkit.tasks import Task

SHOWN, HIDDEN = 2, 1
_SPLITS = ["train"] * 8 + ["dev", "test"]
_USUAL, _OUTSIZED = range(10), range(10, 30)


@dataclass(frozen=True)
class Line:
    """`f(x) = x*slope+offset`, at some inputs. Its kind is one of Absolute Zero's, or "question"."""

    kind: str
    slope: int
    offset: int
    inputs: tuple[int, ...]

    @property
    def values(self) -> list[int]:
        return [x * self.slope + self.offset for x in self.inputs]

    @property
    def problem(self) -> Problem:
        calls, results = tuple(f"({x},)" for x in self.inputs), tuple(map(str, self.values))
        program = f"def f(x): return x*{self.slope}+{self.offset}"
        return Problem(self.kind, program, calls, results, SHOWN if self.kind == "program" else 1)

    @property
    def question(self) -> str:
        plain = f"What is {self.inputs[0]}*{self.slope}+{self.offset}?"
        return plain if self.kind == "question" else self.problem.question


def draw_problems(n: int, split: str, *, outsized: float = 0.5) -> list[Problem]:
    """So many different ones of each kind. A question belongs to one of train, dev and test."""
    return [line.problem for kind in KINDS for line in _different(kind, n, split, outsized)]


def draw_questions(n: int, split: str, *, outsized: float = 0.5) -> list[Task]:
    lines = _different("question", n, split, outsized)
    return [Task(f"question {n}", line.question, str(line.values[0])) for n, line in enumerate(lines)]


def _different(kind: str, n: int, split: str, outsized: float) -> list[Line]:
    if split not in _SPLITS:
        raise ValueError(f"split must be train, dev or test, not {split!r}.")
    lines: dict[str, Line] = {}
    for line in islice(draw_lines(kind, split, outsized, random.Random(f"{kind} {split}")), 20 * n):
        lines.setdefault(line.question, line)
        if len(lines) == n:
            return list(lines.values())
    raise ValueError(f"Ask for 1 to about {len(lines)} tasks of a kind from the {split} split, not {n}.")


def draw_lines(kind: str, split: str, outsized: float, rng: random.Random) -> Iterator[Line]:
    while True:
        x = rng.choice(_OUTSIZED if rng.random() < outsized else _USUAL)
        others = (x + 1, rng.choice([n for n in _USUAL if n not in (x, x + 1)])) if kind == "program" else ()
        line = Line(kind, rng.randint(2, 9), rng.randint(1, 9), (x, *others))
        if _SPLITS[int(digest(line.question), 16) % len(_SPLITS)] == split:
            yield line
