"""Write a new skill card from a task on which every graph failed.

A writer is called as `write(task, tried, rng)`, with the plans that failed, and returns a card or `None`.
"""

import random
import re
from collections.abc import Callable, Sequence

from labkit.engine import Engine
from labkit.engine.requests import digest
from labkit.library import Skill
from labkit.selfplay.graph import Rules
from labkit.selfplay.plans import random_plan
from labkit.tasks import Task
from labkit.tasks.prompting import chat

Writer = Callable[[Task, Sequence[str], random.Random], Skill | None]


def card_for(task: Task, plan: str, rng: random.Random) -> Skill:
    return _card(task, f"Use {plan}.", rng)


def untried_plan(rules: Rules) -> Writer:
    """A writer that needs no language model: it advises a plan that has not failed yet, for trial."""

    def write(task: Task, tried: Sequence[str], rng: random.Random) -> Skill | None:
        plans = (random_plan(rules, rng) for _ in range(20))
        return next((card_for(task, plan, rng) for plan in plans if plan not in tried), None)

    return write


def written_by(engine: Engine, rules: Rules) -> Writer:
    """A writer that asks a language model, as the paper does."""

    def write(task: Task, tried: Sequence[str], rng: random.Random) -> Skill | None:
        question = f"Task: {task.prompt}\nTried: {'; '.join(dict.fromkeys(tried))}"
        prompt = chat(__package__, "card", question, roles=", ".join(rules.roles))
        [[reply]] = engine.generate(
            [prompt], temperature=0.7, max_tokens=48, stop="\n", seed=rng.getrandbits(31)
        )
        return _card(task, reply.text.strip(), rng) if reply.status == "ok" and reply.text.strip() else None

    return write


def _card(task: Task, advice: str, rng: random.Random) -> Skill:
    """Its description is a few of the task's words, by which it is found. Numbers and names are left out."""
    words = list(dict.fromkeys(re.findall(r"\b[a-z]{3,20}\b", task.prompt) or task.prompt[:100].split()))
    kept = set(rng.sample(words, min(4, len(words))))
    description = f"For {' '.join(word for word in words if word in kept)}."
    return Skill(f"card-{digest(description, advice)[:8]}", description, advice)
