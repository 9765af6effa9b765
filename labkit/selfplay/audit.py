"""Audit skills on any model or agent, with no training: the hidden and visible design, under a budget.

Departs from the paper: its rule errs more with every look, so the default is the strict rule, which does
not. That needs independent groups, so tasks are drawn with replacement.
"""

import logging
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import polars as pl

from labkit.engine import BudgetExceeded, Engine, Prompt
from labkit.library import Skill
from labkit.selfplay.arms import AgentFunction, Arms, Test, with_agent, with_engine
from labkit.selfplay.withdrawal import SkillLedger
from labkit.tasks import Task, reasoning_prompt

log = logging.getLogger("labkit")

_VERDICTS = {"admit": "keep", "withdraw": "withdraw", "undecided": "undecided"}
_MAX_FORECAST = 10_000  # groups
_TYPES: dict[str, Any] = dict.fromkeys(["gain", "low", "high"], pl.Float64)
_TYPES |= dict.fromkeys(["more_groups", "prompt_tokens"], pl.Int64)
_TYPES |= dict.fromkeys(["helped", "hurt"], pl.List(pl.String))


def audit_skills(
    engine: Engine | AgentFunction,
    skills: Sequence[Skill],
    tasks: Sequence[Task],
    *,
    groups: int = 200,
    rule: str = "strict",
    allocation: str | None = None,
    prompt: Callable[[Task], Prompt] = reasoning_prompt,
    batch: int = 8,
    seed: int = 0,
    **sampling: Any,
) -> pl.DataFrame:
    """Keep, withdraw or undecided for each skill, against using none, from at most `groups` groups of five.

    In place of an engine, give your own `agent(task, skill_text)`, which returns a reply or a score.
    Testing a skill stops at its verdict. `seed` draws the tasks and tests. `sampling` goes to `generate`.
    """
    # Thompson sampling favours the worst skill, which the strict rule may never decide, and starves the rest.
    allocation = allocation or ("thompson" if rule == "paper" else "uniform")
    if not skills or not tasks or min(groups, batch) < 1 or allocation not in ("thompson", "uniform"):
        raise ValueError("An audit needs skills, tasks and groups, and 'thompson' or 'uniform' allocation.")
    if not isinstance(engine, Engine) and (sampling or prompt is not reasoning_prompt):
        raise ValueError("An agent function makes its own calls, so it takes no prompt or sampling settings.")
    play = with_engine(engine, prompt, sampling) if isinstance(engine, Engine) else with_agent(engine)
    ledger, repeated = SkillLedger(seed=seed, rule=rule), Counter(skill.name for skill in skills)
    audited = {
        f"{skill.name} ({skill.source or n})" if repeated[skill.name] > 1 else skill.name: _Audited(
            _tests(skill, tasks, rule, seed)
        )
        for n, skill in enumerate(skills)
    }
    used = Counter[str]()
    while used.total() < groups:
        undecided = [name for name in audited if ledger.decide(name) == "undecided"]
        tests: list[tuple[str, Test]] = []
        for _ in range(min(batch, groups - used.total())):
            if left := [name for name in undecided if rule == "strict" or used[name] < len(tasks)]:
                name = (
                    ledger.next_to_test(left) if allocation == "thompson" else min(left, key=used.__getitem__)
                )
                tests.append((name, next(audited[name].tests)))
                used[name] += 1
        if not tests:
            break
        try:
            played = play([test for _, test in tests])
        except BudgetExceeded:
            log.warning("The budget ran out, so the audit reports what it has.")
            break
        for (name, test), arms in zip(tests, played, strict=True):
            audited[name].played.append((test.task, arms))
            if arms:  # an outage is no evidence
                ledger.record_scores(name, arms.hidden, arms.visible)
    return pl.DataFrame([one.row(name, ledger) for name, one in audited.items()], schema_overrides=_TYPES)


@dataclass
class _Audited:
    tests: Iterator[Test]
    played: list[tuple[Task, Arms | None]] = field(default_factory=list)

    def row(self, name: str, ledger: SkillLedger) -> dict[str, Any]:
        scored = [arms for _, arms in self.played if arms]
        gains: dict[str, list[float]] = defaultdict(list)
        for task, arms in self.played:
            gains[task.id] += [arms.gain] if arms else []
        means = {task: round(sum(own) / len(own), 9) for task, own in gains.items() if own}
        ranked = sorted(means, key=lambda task: -abs(means[task]))
        verdict = _VERDICTS[ledger.decide(name)]
        return {
            "skill": name,
            "verdict": verdict,
            **ledger.summary(name),
            "prompt_tokens": scored[-1].extra_tokens if scored else None,
            "errors": len(self.played) - len(scored),
            "more_groups": _forecast(scored, ledger.rule) if verdict == "undecided" else None,
            "helped": [task for task in ranked if means[task] > 0],
            "hurt": [task for task in ranked if means[task] < 0],
        }


def _tests(skill: Skill, tasks: Sequence[Task], rule: str, seed: int) -> Iterator[Test]:
    """Every skill meets the same tasks, so they share their hidden arms through the cache."""
    rng, visits = random.Random(seed), Counter[int]()
    if rule == "paper":
        yield from (Test(task, skill.advice, 0) for task in rng.sample(tasks, len(tasks)))
    while rule == "strict":
        index = rng.randrange(len(tasks))
        yield Test(tasks[index], skill.advice, visits[index])
        visits[index] += 1


def _forecast(scored: Sequence[Arms], rule: str) -> int | None:
    """About how many more groups would bring a verdict, if they went as these did."""
    ledger, repeating, more = SkillLedger(rule=rule), cycle(scored), -len(scored)
    while scored and more < _MAX_FORECAST:
        step = -more if more < 0 else math.ceil((more + 1) / 10)
        for arms in islice(repeating, step):
            ledger.record_scores("skill", arms.hidden, arms.visible)
        more += step
        if more and ledger.decide("skill") != "undecided":
            return more
    return None
