"""Episodes for a Director's warm start. Every plan for a real task is random, so no graph is taught."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from string import ascii_lowercase

from labkit.engine import Message
from labkit.library import Skill
from labkit.selfplay.director import NEXT, opening, said
from labkit.selfplay.graph import Rules
from labkit.selfplay.plans import plan_edits, random_plan, small_plans
from labkit.tasks import Task
from labkit.testbeds.selfplay.cards import card_for


def demonstrations(
    tasks: Sequence[Task],
    rules: Rules,
    count: int,
    *,
    descriptions: Sequence[str] = (),
    gibberish: float = 0.0,
    guidance: Mapping[str, Callable[[str], bool]] | None = None,
    seed: int = 0,
) -> Iterator[tuple[list[Message], str]]:
    """The turns of `count` episodes, which teach the edits, and to follow one of the cards if there are any.

    Some cards borrow one of `descriptions`, so that its words are known. A `gibberish` share of the tasks
    are in invented languages, each with a plan of its own: that makes a new model read the task.
    Half of the others get one of the texts in `guidance`, and only plans that its function allows.
    """
    if not all(any(map(allows, small_plans(rules))) for allows in (guidance or {}).values()):
        raise ValueError("The guidance allows none of the plans that the rules do.")
    rng = random.Random(seed)
    languages = [
        (["".join(rng.choices(ascii_lowercase, k=3)) for _ in range(8)], random_plan(rules, rng))
        for _ in range(12)
    ]
    for _ in range(count):
        if rng.random() < gibberish:
            words, plan = rng.choice(languages)
            messages = opening(Task("", " ".join(rng.choices(words, k=rng.randint(6, 16))), ""), (), rules)
        else:
            task = rng.choice(tasks)
            text, allows = rng.choice([*guidance.items()]) if guidance and rng.random() < 0.5 else ("", bool)
            plans = [_allowed_plan(allows, rules, rng) for _ in range(rng.choice([1, 1, 2, 3]))]
            cards = [_card(task, plan, descriptions, rng) for plan in plans] if rng.random() < 0.8 else []
            messages, plan = opening(task, cards, rules, guidance=text), rng.choice(plans)
        for edit in _with_a_slip(plan_edits(plan, rules), rules, rng):
            yield messages, edit
            messages = [*messages, said(edit), NEXT]


def _allowed_plan(allows: Callable[[str], bool], rules: Rules, rng: random.Random) -> str:
    while not allows(plan := random_plan(rules, rng)):
        pass
    return plan


def _card(task: Task, plan: str, descriptions: Sequence[str], rng: random.Random) -> Skill:
    card = card_for(task, plan, rng)
    return (
        replace(card, description=rng.choice(descriptions)) if descriptions and rng.random() < 0.5 else card
    )


def _with_a_slip(edits: list[str], rules: Rules, rng: random.Random) -> list[str]:
    """Now and then start with the wrong role and mend it, which shows the edits that no plan needs."""
    wrong, right = rng.choice(rules.roles), edits[0].split()[2]
    if rng.random() > 0.06 or wrong == right or len(edits) + 2 > rules.max_edits:
        return edits
    return [f"add A {wrong}", *rng.choice([[f"prompt A {right}"], ["delete A", edits[0]]]), *edits[1:]]
