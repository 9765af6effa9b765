"""Divide a user's tasks into the three splits that an optimisation needs."""

from collections.abc import Sequence
from dataclasses import replace

from labkit.engine.requests import digest
from labkit.tasks import Task

_SHARES = {"train": 0.35, "dev": 0.25, "test": 0.4}


def three_splits(tasks: Sequence[Task], *, seed: int = 0) -> tuple[list[Task], list[Task], list[Task]]:
    """Training, validation and test tasks. A task's own `split` is obeyed, and the rest are dealt at random.

    If the tasks name only a training and a test split, validation takes its share of the first.
    """
    splits: dict[str, list[Task]] = {name: [] for name in [*_SHARES, ""]}
    labels: dict[str, str] = {}
    for task in sorted(tasks, key=lambda task: (not task.split, digest(seed, task.prompt))):
        if task.split not in splits:
            raise ValueError(f"Task {task.id} has the split {task.split!r}. Use train, validation or test.")
        if task.prompt not in labels:
            splits[labels.setdefault(task.prompt, task.split)].append(task)
        elif task.split not in ("", labels[task.prompt]):
            raise ValueError(f"The prompt of task {task.id} is in two splits.")
    free, names = splits.pop(""), list(_SHARES)
    if not free and not splits["dev"]:
        free, splits["train"], names = splits["train"], [], ["train", "dev"]
    for task in free:
        emptiest = min(names, key=lambda name: len(splits[name]) / _SHARES[name])
        splits[emptiest].append(replace(task, split=emptiest))
    if empty := [name for name, own in splits.items() if not own]:
        raise ValueError(f"There are no tasks for the {empty[0].replace('dev', 'validation')} split.")
    return splits["train"], splits["dev"], splits["test"]
