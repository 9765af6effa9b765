"""A user's file of functions and file of goals, as worlds."""

import inspect
import runpy
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from labkit.delegation import World
from labkit.delegation.calls import describe
from labkit.paths import StrPath
from labkit.tasks import Task
from labkit.tasks.tables import read_table, read_text

_COLUMNS = {
    "goal": ("goal", "goals", "prompt", "question", "task", "instruction"),
    "answer": ("answer", "expected", "expected_answer", "reference", "ground_truth"),
}


def read_goals(path: StrPath) -> list[Task]:
    """From a table, or a text file with one to a line. A goal with no answer has "" for one."""
    file = Path(path).expanduser()
    if file.suffix.lower() in (".txt", ".md"):
        rows = [(line, "") for line in read_text(file).splitlines()]
    else:
        table = read_table(file, _COLUMNS)
        texts = table.cells("goal")
        rows = list(
            zip(texts, table.cells("answer") if "answer" in table else [""] * len(texts), strict=True)
        )
    rows = [
        (str(goal).strip(), "" if answer is None else str(answer).strip()) for goal, answer in rows if goal
    ]
    if not (goals := [(goal, answer) for goal, answer in rows if goal]):
        raise ValueError(f"{file} has no goals.")
    return [Task(f"goal {number}", goal, answer, "short") for number, (goal, answer) in enumerate(goals, 1)]


def make_world(goal: Task, tools: str, *, judge: str | None = None, **settings: Any) -> World:
    """`tools` is a file, whose own public functions are taken, or "file.py:name" for a list of functions.

    The file is run afresh. A `judge` in the same file sees the variables that the tools have changed.
    """
    loaded: dict[Path, dict[str, Any]] = {}

    def load(reference: str) -> tuple[dict[str, Any], str]:
        name, _, part = reference.rpartition(":") if ".py:" in reference else (reference, "", "")
        if not (file := Path(name).expanduser().resolve()).is_file():
            raise ValueError(f"There is no file {name}.")
        if file not in loaded:
            loaded[file] = _run(file)
        if part and part not in loaded[file]:
            raise ValueError(f"{name} defines nothing named {part!r}.")
        return loaded[file], part

    judging: Any = partial(_grade, goal) if goal.answer else None
    if judge:
        names, part = load(judge)
        if not callable(judging := names.get(part)):
            raise ValueError(f"judge must be 'file.py:name', naming a function, not {judge!r}.")
    names, part = load(tools)
    functions = names[part] if part else _own_functions(names, judging)
    if not functions:
        raise ValueError(f"{tools} defines no function to use as a tool.")
    asked = f"{goal.prompt}\nGive the answer alone." if goal.answer and not judge else goal.prompt
    return World(asked, [functions] if callable(functions) else functions, judging, **settings)


def describe_world(world: World) -> str:
    lines = [describe(name, tool) for name, tool in world.tools.items()]
    return "\n".join(
        [*lines, f"After news, these wait for a report: {', '.join(sorted(world.writes)) or 'none'}."]
    )


def _run(file: Path) -> dict[str, Any]:
    """As `python file.py` would, it can import the files beside it."""
    sys.path.insert(0, str(file.parent))
    try:
        return runpy.run_path(str(file))
    finally:
        with suppress(ValueError):
            sys.path.remove(str(file.parent))


def _own_functions(names: dict[str, Any], judge: Any) -> dict[str, Any]:
    """Not those that it imports, nor a judge or a `main`."""
    return {
        name: value
        for name, value in names.items()
        if callable(value)
        and inspect.isfunction(inspect.unwrap(value))
        and value.__module__ == names["__name__"]
        if not name.startswith("_") and name not in ("main", "judge") and value is not judge
    }


def _grade(goal: Task, _world: World, answer: str) -> bool | str:
    return goal.score(answer) == 1 or f"the answer is {goal.answer}"
