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
from labkit.tasks import Task
from labkit.tasks.prompting import chat

Writer = Callable[[Task, Sequence[str], random.Random], Skill | None]


def advising(plan: str, need: str) -> Skill:
    """A card in the form that a warm start teaches. It is found by the words of its `need`."""
    return _named(f"For {need[:1].lower()}{need[1:].rstrip('.?')}.", f"Use {plan}.")


def written_by(engine: Engine, rules: Rules) -> Writer:
    """A writer that asks a language model, as the paper does."""

    def write(task: Task, tried: Sequence[str], rng: random.Random) -> Skill | None:
        question = f"Task: {task.prompt}\nTried: {'; '.join(dict.fromkeys(tried))}"
        prompt = chat(__package__, "card", question, roles=", ".join(rules.roles))
        [[reply]] = engine.generate(
            [prompt], temperature=0.7, max_tokens=48, stop="\n", seed=rng.getrandbits(31)
        )
        advice = reply.text.strip() if reply.status == "ok" else ""
        return _named(f"For {some_words(task, rng)}.", advice) if advice else None

    return write


def some_words(task: Task, rng: random.Random) -> str:
    """Numbers and names are left out."""
    words = list(dict.fromkeys(re.findall(r"\b[a-z]{3,20}\b", task.prompt) or task.prompt[:100].split()))
    kept = set(rng.sample(words, min(4, len(words))))
    return " ".join(word for word in words if word in kept)


def _named(description: str, advice: str) -> Skill:
    return Skill(f"card-{digest(description, advice)[:8]}", description, advice)
