"""Call many small programs in one sandbox. What they should return never enters it."""

import ast
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from labkit.engine import Cache
from labkit.tasks import run_python

_RUNNER = Path(__file__).with_name("program_runner.py").read_text("utf-8")
_SECONDS = 0.5  # of processor time, for all of one program's calls
_AT_ONCE = 128
UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)

# A program that defines `f`, and the arguments of each call, as the text of a tuple.
Job = tuple[str, tuple[str, ...]]


def run_programs(jobs: Sequence[Job], cache: Cache | None = None) -> list[list[str | None]]:
    """The `repr` of what each call returned. None if it failed, or returned anything but a short literal."""
    distinct = list(dict.fromkeys(jobs))
    found: dict[Job, list[str]] = {}
    for first in range(0, len(distinct), _AT_ONCE):
        part = distinct[first : first + _AT_ONCE]
        found.update(zip(part, _run(part, cache), strict=True))
    return [
        [line if is_literal(line) else None for line in (found[job] + [""] * len(job[1]))[: len(job[1])]]
        for job in jobs
    ]


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of an unknown escape, as in a regular expression
        return ast.parse(source)


def value_of(literal: str) -> Any:
    match parse(literal.strip()).body:
        case [ast.Expr(node)]:
            return ast.literal_eval(node)
    raise ValueError(literal)


def is_literal(text: str) -> bool:
    try:
        value_of(text)
    except UNREADABLE:
        return False
    return True


def same(one: str | None, other: str) -> bool:
    return one is not None and is_literal(one) and value_of(one) == value_of(other)


def _run(jobs: list[Job], cache: Cache | None) -> list[list[str]]:
    source = f"{_RUNNER}\nmain({jobs!r}, {_SECONDS})"
    result = run_python(source, timeout=5 + _SECONDS * len(jobs), output_bytes=20_000_000, cache=cache)
    done = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    if len(done) >= len(jobs):
        return done
    # The next program hung or brought the sandbox down. It alone is lost.
    rest = jobs[len(done) + 1 :]
    return [*done, [], *(_run(rest, cache) if rest else [])]
