"""Play an audit's groups: a task three times with a skill hidden, and twice with it visible."""

import inspect
import logging
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from labkit.engine import Engine, Prompt, Reply, StopRun, together
from labkit.engine.requests import make_requests
from labkit.library import with_skill
from labkit.tasks import SandboxUnavailable, Task
from labkit.tasks.rollouts import judge, with_room

log = logging.getLogger("labkit")

HIDDEN, VISIBLE = 3, 2
AgentFunction = Callable[..., str | float | Reply | None]


@dataclass(frozen=True)
class Test:
    """`visit` counts the task's earlier groups for this skill, so that each one is sampled afresh."""

    task: Task
    skill: str
    visit: int


@dataclass(frozen=True)
class Arms:
    hidden: Sequence[float]
    visible: Sequence[float]
    extra_tokens: int | None = None  # in a prompt with the skill

    @property
    def gain(self) -> float:
        return fmean(self.visible) - fmean(self.hidden)


Play = Callable[[Sequence[Test]], list[Arms | None]]  # None for a group that lost a rollout


def with_engine(engine: Engine, prompt: Callable[[Task], Prompt], sampling: dict[str, Any]) -> Play:
    settings: dict[str, Any] = {"temperature": 0.7} | with_room(prompt, sampling)

    def score(test: Test, hidden: list[Reply], visible: list[Reply]) -> Arms | None:
        if any(reply.missing for reply in hidden + visible):
            return None
        scores = [judge(test.task, reply, engine.cache)[0] for reply in hidden + visible]
        return Arms(scores[:HIDDEN], scores[HIDDEN:], visible[0].input_tokens - hidden[0].input_tokens)

    def play(tests: Sequence[Test]) -> list[Arms | None]:
        requests = [
            make_requests(asked, n=n, seed=test.visit, **settings)
            for test in tests
            for asked, n in (
                (prompt(test.task), HIDDEN),
                (with_skill(prompt(test.task), test.skill), VISIBLE),
            )
        ]
        replies = engine.complete(requests)
        return list(map(score, tests, replies[::2], replies[1::2]))

    return play


def with_agent(agent: AgentFunction) -> Play:
    """An agent with a `seed` parameter is given another for each rollout. Its engine calls share batches."""
    if not callable(agent) or inspect.iscoroutinefunction(agent):
        raise TypeError("An audit needs an Engine, or an ordinary function of a task and a skill's text.")
    takes_seed, errors = "seed" in inspect.signature(agent).parameters, list[Exception]()
    has_scored = False

    def roll_out(test: Test, slot: int) -> float:
        seed = {"seed": test.visit * (HIDDEN + VISIBLE) + slot} if takes_seed else {}
        try:
            result = agent(test.task, "" if slot < HIDDEN else test.skill, **seed)
        except (StopRun, SandboxUnavailable):
            raise
        except Exception as error:
            errors.append(error)
            return math.nan
        return _as_score(test.task, result)

    def play(tests: Sequence[Test]) -> list[Arms | None]:
        nonlocal has_scored
        size, errors[:] = HIDDEN + VISIBLE, []
        scores = together(partial(roll_out, test, slot) for test in tests for slot in range(size))
        if len(errors) == len(scores) and not has_scored:  # the agent is broken, and not one task
            raise errors[0]
        if errors:
            log.warning(
                "The agent raised %s, so %d rollouts are left out.", type(errors[0]).__name__, len(errors)
            )
        has_scored = True
        groups = [scores[start : start + size] for start in range(0, len(scores), size)]
        return [None if any(map(math.isnan, own)) else Arms(own[:HIDDEN], own[HIDDEN:]) for own in groups]

    return play


def _as_score(task: Task, result: Any) -> float:
    if isinstance(result, str | Reply):
        return task.score(result) if isinstance(result, str) else judge(task, result, None)[0]
    if result is None:
        return math.nan
    if not (isinstance(result, numbers.Real) or hasattr(result, "item")) or result < 0 or result > 1:
        raise ValueError(f"An agent returns a reply, a score from 0 to 1, or None, and not {result!r:.80}.")
    return float(result)
