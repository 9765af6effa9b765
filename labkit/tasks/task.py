"""A task, and the user's own tasks from a file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from labkit.engine.cache import Cache
from labkit.engine.requests import check_size, digest
from labkit.paths import StrPath
from labkit.tasks.graders import grade_code, grade_short
from labkit.tasks.mathematics import grade_math
from labkit.tasks.tables import read_table

Grader = Callable[[str, str], float]
GRADERS: dict[str, Grader] = {"math": grade_math, "short": grade_short, "code": grade_code}
_COLUMNS = {
    "prompt": ("prompt", "question", "query", "problem", "instruction", "input", "task"),
    "answer": ("answer", "answers", "target", "ground_truth", "ground_truths", "expected", "tests", "label"),
    "id": ("id", "task_id"),
    "family": ("family", "category"),
    "split": ("split",),
}
_SPLITS = {"training": "train", "testing": "test", "val": "dev", "valid": "dev", "validation": "dev"}


@dataclass(frozen=True)
class Task:
    """`answer` is what the grader compares with: tests for code, or a tuple if several answers are right.

    `grader` is "math", "short", "code", or a function of (reply, answer) that gives a score from 0 to 1.
    """

    id: str
    prompt: str
    answer: str | tuple[str, ...]
    grader: str | Grader = "short"
    family: str = ""
    split: str = ""
    meta: dict[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        check_size(self.prompt, f"Task {self.id}")
        if not callable(self.grader) and self.grader not in GRADERS:
            raise ValueError(f"grader must be a function or one of {list(GRADERS)}, not {self.grader!r}.")

    @property
    def answers(self) -> tuple[str, ...]:
        return self.answer if isinstance(self.answer, tuple) else (self.answer,)

    def score(self, reply: str, *, cache: Cache | None = None) -> float:
        if self.grader == "code":
            tests = "\n".join(self.answers)  # a list of tests must all pass
            return float(grade_code(reply, tests, setup=self.meta.get("setup", ""), cache=cache))
        grader = GRADERS[self.grader] if isinstance(self.grader, str) else self.grader
        scores = [grader(reply, answer) for answer in self.answers]
        if any(score is None or math.isnan(score) or not 0 <= score <= 1 for score in scores):
            raise ValueError(f"The grader gave task {self.id} {scores}; a score runs from 0 to 1.")
        return float(max(scores))


def read_tasks(path: StrPath, *, grader: str | Grader = "short") -> list[Task]:
    """Tasks from CSV, TSV, JSON Lines or Parquet. Columns that labkit does not know go into `meta`."""
    table = read_table(path, _COLUMNS)
    frame = table.frame.with_columns(table.prompts("prompt"))
    if "input" in frame.columns:  # beside an instruction, it is the rest of the prompt
        frame = frame.with_columns(
            pl.concat_str("prompt", table.text("input"), separator="\n\n", ignore_nulls=True)
        )
    if "answer" not in frame.columns:
        if isinstance(grader, str):
            raise ValueError(f"{path} needs a column named one of: {', '.join(_COLUMNS['answer'])}.")
        frame = frame.with_columns(answer=pl.lit(""))
    elif frame["answer"].dtype == pl.List:
        table.refuse(frame["answer"].list.len().fill_null(0) == 0, "answer", "so no reply could be right")
    else:
        frame = frame.with_columns(table.text("answer").fill_null(""))
        if isinstance(grader, str):
            table.refuse(frame["answer"] == "", "answer", "so no reply could be right")
    frame = frame.with_columns(
        table.text(name) for name in ("id", "family", "split") if name in frame.columns
    )
    if "id" in frame.columns:
        table.refuse(
            frame["id"].is_not_null() & ~frame["id"].is_first_distinct(), "id", "which is used above"
        )
    tasks = []
    for number, row in enumerate(frame.iter_rows(named=True), 1):
        known = {name: row.pop(name, None) for name in _COLUMNS}
        answer = tuple(map(str, known["answer"])) if isinstance(known["answer"], list) else known["answer"]
        split = (known["split"] or "").lower()
        labels = known["family"] or "", _SPLITS.get(split, split)
        tasks.append(Task(known["id"] or f"row-{number}", known["prompt"], answer, grader, *labels, row))
    return tasks


def split_tasks(
    tasks: Sequence[Task], train: int, test: int, *, seed: int = 0
) -> tuple[list[Task], list[Task]]:
    """At most so many training and test tasks, with no prompt twice. A task's own `split` is obeyed."""
    ordered = sorted(
        {task.prompt: task for task in tasks}.values(), key=lambda task: digest(seed, task.prompt)
    )
    free = [task for task in ordered if not task.split]
    share = min(train, math.ceil(len(free) * train / max(train + test, 1)))
    training = [task for task in ordered if task.split == "train"] + free[:share]
    testing = [task for task in ordered if task.split == "test"] + free[share:]
    if not training or not testing:
        raise ValueError("There must be at least one task for the train split and one for the test split.")
    return training[:train], testing[:test]
