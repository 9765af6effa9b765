"""Cards that advise a plan, for a lab with no model that could write them."""

import random
from collections.abc import Sequence

from labkit.library import Skill
from labkit.selfplay.cards import Writer, advising, some_words
from labkit.selfplay.graph import Rules
from labkit.selfplay.plans import random_plan
from labkit.tasks import Task


def card_for(task: Task, plan: str, rng: random.Random) -> Skill:
    return advising(plan, some_words(task, rng))


def untried_plan(rules: Rules) -> Writer:
    """A writer that needs no language model: it advises a plan that has not failed yet, for trial."""

    def write(task: Task, tried: Sequence[str], rng: random.Random) -> Skill | None:
        plans = (random_plan(rules, rng) for _ in range(20))
        return next((card_for(task, plan, rng) for plan in plans if plan not in tried), None)

    return write
