"""What the two harnesses whose agents write a short program have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from labkit.adaptation.harness import Agent
from labkit.engine.requests import digest
from labkit.library import with_skill
from labkit.tasks import Execution, Task, extract_code
from labkit.tasks.prompting import chat

_CYCLE = ["test", "train", "dev", "test", "train", "test", "dev"]


def deal(tasks: Sequence[Task], count: int, split: str) -> list[Task]:
    """So many of a split's tasks, with the families in turn. A prompt is in one split only."""
    if split not in _CYCLE:
        raise ValueError(f"split must be train, dev or test, not {split!r}.")
    distinct = sorted(
        {task.prompt: task for task in reversed(tasks)}.values(), key=lambda t: digest(t.prompt)
    )
    turns: list[tuple[int, Task]] = []
    for family in sorted({task.family for task in distinct}):
        own = [task for task in distinct if task.family == family]
        turns += enumerate(task for place, task in enumerate(own) if _CYCLE[place % len(_CYCLE)] == split)
    if not 0 < count <= len(turns):
        raise ValueError(f"The {split} split has {len(turns)} tasks, so it cannot give {count}.")
    return [replace(task, split=split) for _, task in sorted(turns, key=lambda turn: turn[0])[:count]]


def ask_for_code(agent: Agent, prompt: str, skill: str, task: Task, **settings: Any) -> str:
    return extract_code(agent.ask(with_skill(chat(__package__, prompt, task.prompt), skill), **settings))


def printed(execution: Execution) -> str:
    """A program's output, or why it failed."""
    if execution.passed:
        return execution.stdout.strip()
    return (execution.stderr.strip().splitlines() or [execution.status])[-1]
