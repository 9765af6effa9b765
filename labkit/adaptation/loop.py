"""RASI writes a first skill with no rollouts. RASU improves it from its failures."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from labkit.adaptation.checks import copied
from labkit.adaptation.gates import Gate, strict_gain
from labkit.adaptation.harness import Executor, Outage, OutOfRollouts
from labkit.adaptation.history import Draft, History, Revision
from labkit.adaptation.optimiser import Optimiser
from labkit.engine import BudgetExceeded
from labkit.tasks import Task

# (optimiser, skill, failures, share of the run that has passed)
Update = Callable[[Optimiser, str, pl.DataFrame, float], Draft]


def initialise(optimiser: Optimiser) -> Draft:
    """RASI; or RFSI, if the optimiser has no index."""
    return optimiser.revise("", optimiser.lessons(optimiser.requirements()))


def rasu(optimiser: Optimiser, skill: str, failures: pl.DataFrame, _progress: float = 0.0) -> Draft:
    """RASU's step: turn failures into needs, needs into lessons, and lessons into a candidate."""
    return optimiser.revise(skill, optimiser.lessons(optimiser.diagnose(skill, failures)))


def improve(
    start: Draft,
    executor: Executor,
    optimiser: Optimiser,
    training: Sequence[Task],
    validation: Sequence[Task],
    *,
    update: Update = rasu,
    gate: Gate = strict_gain,
    batch: int = 40,
    epochs: int = 2,
) -> History:
    """Keep a candidate only if the gate passes it. It ends after the epochs, or at the executor's limit."""
    log = Log(start, executor, training, validation, batch)
    batches = list(_batches(training, batch, epochs, optimiser.seed))
    with log.until_spent(f"all {epochs} epochs were run"):
        for step, tasks in enumerate(batches):
            executor.check_room(len(tasks) + len(validation))
            skill = log.history.best.draft.text
            failures = executor.run(skill, tasks).filter(pl.col("score") < 1)
            if failures.is_empty():
                continue
            progress = executor.spent / executor.limit if executor.limit else step / len(batches)
            candidate = update(
                replace(optimiser, seed=1000 * optimiser.seed + step), skill, failures, progress
            )
            if candidate.text.strip() in (skill.strip(), ""):
                log.add(candidate, False, "it is unchanged or empty")
            elif gate(partial(differences, executor, candidate.text, skill), validation):
                log.add(candidate, True, "the gate passed it")
            else:
                log.add(candidate, False, "the gate refused it")
    return log.history


def differences(executor: Executor, candidate: str, skill: str, tasks: Sequence[Task]) -> np.ndarray:
    """The candidate's scores less the skill's, leaving out tasks on which either met an outage."""
    old, new = (executor.run(text, tasks)["score"] for text in (skill, candidate))
    if (paired := (new - old).drop_nulls()).is_empty():
        raise Outage("Every validation rollout met an outage.")
    return paired.to_numpy()


class Log:
    """A run's history as it is made. It refuses a run that could show nothing, or that would leak."""

    def __init__(
        self,
        start: Draft,
        executor: Executor,
        training: Sequence[Task],
        validation: Sequence[Task],
        batch: int,
    ) -> None:
        if not training or not validation or batch < 1:
            raise ValueError("An update needs training tasks, validation tasks, and a batch of at least 1.")
        if {task.prompt for task in training} & {task.prompt for task in validation}:
            raise ValueError("A validation task is also a training task.")
        if any(task.split == "test" for task in [*training, *validation]):
            raise ValueError("An update must not see a task of the test split.")
        fewest = 2 * len(validation) + min(batch, len(training))
        if executor.limit is not None and executor.limit < fewest:
            raise ValueError(f"One step takes {fewest} rollouts, but the limit is {executor.limit}.")
        self.executor, self.training, self.validation, self.history = (
            executor,
            training,
            validation,
            History(),
        )
        executor.run(start.text, validation)
        self.add(start, True, "it is the start")

    def add(self, draft: Draft, accepted: bool, reason: str) -> None:
        score, flags = (
            self.executor.known_score(draft.text, self.validation),
            copied(draft.text, self.training),
        )
        self.history.revisions.append(
            Revision(draft, accepted, reason, score, self.executor.spent, tuple(flags))
        )

    @contextmanager
    def until_spent(self, otherwise: str) -> Iterator[None]:
        """A run that uses up its rollouts or its engine's budget ends with what it has."""
        try:
            yield
        except (OutOfRollouts, BudgetExceeded) as spent:
            self.history.stopped = str(spent)
        else:
            self.history.stopped = otherwise


def _batches(tasks: Sequence[Task], size: int, epochs: int, seed: int) -> Iterator[list[Task]]:
    rng = random.Random(seed)
    for _ in range(epochs):
        order = rng.sample(tasks, len(tasks))
        yield from (order[start : start + size] for start in range(0, len(order), size))
