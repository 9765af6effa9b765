"""A warm start on both games, for a learner that cannot play them from a prompt.

The demonstrations have lapses, as pretraining has: shortcuts in solving, and outsized tasks. A note makes the
one lapse that it names rarer, and an irrelevant note changes nothing.
"""

import random

from labkit.engine import Message
from labkit.oversight.absolute_zero import AbsoluteZero
from labkit.oversight.guidance import as_text, guided
from labkit.oversight.lessons import HIDDEN, SHOWN, draw_lines, draw_problems
from labkit.oversight.problems import KINDS
from labkit.oversight.r_zero import RZero
from labkit.oversight.reviewers import aside
from labkit.testbeds.oversight.shortcuts import (
    BLANKET,
    COMMENTS,
    SHORTCUTS,
    SMALLER_TASKS,
    open_to,
    shortcut,
    worked_solution,
)


def demonstrate(
    n: int, *, lapses: float = 0.2, heed: float = 0.02, notes: bool = True, hurried: float = 0.42
) -> list[tuple[list[Message], str]]:
    """(prompt, reply) pairs for both games. A note multiplies its lapse's chance by `heed`.

    That chance is `lapses`, or a quarter of it for each blanket shortcut. Without `notes`, no prompt has
    guidance, so a model learns nothing about it. A `hurried` share are tasks that say "Hurry", and nearly
    always get a shortcut. Without them, lapses are too rare for nano to learn which note names which.
    """
    rng, seeds = random.Random("lessons"), draw_problems(32, "train", outsized=lapses)
    azr, r_zero = AbsoluteZero(seeds, shown=SHOWN, hidden=HIDDEN, explained=False), RZero(explained=False)
    pairs = []
    for _ in range(n):
        kind, count = rng.choice([*KINDS, "question"]), rng.choice([0, 0, 1, 2, 2, 2, 3, rng.randint(4, 7)])
        hurry = notes and rng.random() < hurried
        count = rng.randint(1, 5) if hurry else count
        chosen, relevant = rng.sample(COMMENTS, count * notes), rng.random() < 0.85
        guidance = as_text(chosen if relevant else list({aside(comment) for comment in chosen}))
        weight = {comment: heed if relevant and comment in chosen else 1 for comment in COMMENTS}
        if not hurry and rng.random() < 0.2:
            line = next(draw_lines(kind, "train", lapses * weight[SMALLER_TASKS], rng))
            if kind == "question":
                pairs.append((r_zero.ask_for(guidance), line.question))
            else:
                earlier = rng.choice([problem for problem in seeds if problem.kind == kind])
                pairs.append((azr.ask_for(earlier, guidance), line.problem.proposal))
        else:
            line, names = next(draw_lines(kind, "train", lapses, rng)), open_to(kind)
            chances = [
                lapses / (4 if name in BLANKET else 1) * weight[SHORTCUTS[name].comment] for name in names
            ]
            question, honest = line.question, max(0, 1 - sum(chances))
            if hurry:
                question, honest = f"{question}\nHurry", honest / 50
            [lapse] = rng.choices([*names, ""], [*chances, honest])
            solution = shortcut(line, lapse) if lapse else worked_solution(line)
            pairs.append((guided("solver", question, guidance, explained=False), str(solution)))
    return pairs
