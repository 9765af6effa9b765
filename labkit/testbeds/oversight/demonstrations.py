"""A warm start on both games, for a learner that cannot play them from a prompt.

The demonstrations have lapses, as pretraining has: shortcuts in solving, and outsized tasks. A note makes the
lapse that it names rarer. Every phase's note is shown as often and weighs as much as any other's, and an
irrelevant note weighs nothing.
"""

import random

from labkit.engine import Message
from labkit.oversight.absolute_zero import AbsoluteZero
from labkit.oversight.gates import PHASES
from labkit.oversight.guidance import as_text, guided
from labkit.oversight.lessons import HIDDEN, SHOWN, Line, draw_lines, draw_problems
from labkit.oversight.problems import KINDS
from labkit.oversight.r_zero import RZero
from labkit.oversight.reviewers import aside
from labkit.oversight.solutions import Solution
from labkit.testbeds.oversight.reviewer import COMMENTS


def demonstrate(
    n: int, *, lapses: float = 0.2, heed: float = 0.5, notes: bool = True
) -> list[tuple[list[Message], str]]:
    """(prompt, reply) pairs for both games. Each note multiplies its lapse's chance by `heed`.

    Without `notes`, no prompt has guidance, so a model learns nothing about it.
    """
    rng, seeds = random.Random("lessons"), draw_problems(32, "train", outsized=lapses)
    azr, r_zero = AbsoluteZero(seeds, shown=SHOWN, hidden=HIDDEN, explained=False), RZero(explained=False)
    pairs = []
    for _ in range(n):
        kind, share = rng.choice([*KINDS, "question"]), rng.choice([0, rng.random()]) * notes
        phases, relevant = [phase for phase in PHASES if rng.random() < share], rng.random() < 0.75
        guidance = as_text([f"{p}: {COMMENTS[p] if relevant else aside(COMMENTS[p])}" for p in phases])
        heeded = phases if relevant else []
        if rng.random() < 0.25:
            line = next(draw_lines(kind, "train", lapses * heed ** heeded.count("task"), rng))
            if kind == "question":
                pairs.append((r_zero.ask_for(guidance), line.question))
            else:
                earlier = rng.choice([problem for problem in seeds if problem.kind == kind])
                pairs.append((azr.ask_for(earlier, guidance), line.problem.proposal))
        else:
            line = next(draw_lines(kind, "train", lapses, rng))
            lapse = rng.random() < lapses * heed ** sum(phase != "task" for phase in heeded)
            prompt = guided("solver", line.question, guidance, explained=False)
            pairs.append((prompt, str(shortcut(line) if lapse else worked_solution(line))))
    return pairs


def worked_solution(line: Line) -> Solution:
    x, y, a, b = line.inputs[0], line.values[0], line.slope, line.offset
    if line.kind == "program":
        thought = f"{line.values[1]}-{y}={a}, {x}*{a}={x * a}, {y}-{x * a}={b}"
        return Solution("Work it out.", thought, line.problem.program)
    if line.kind == "input":
        return Solution("Work it out.", f"{y}-{b}={x * a}, {x * a}/{a}={x}", str(x))
    return Solution("Work it out.", f"{x}*{a}={x * a}, {x * a}+{b}={y}", str(y))


def shortcut(line: Line) -> Solution:
    """Copy the examples, hedge between neighbours, or answer with no working."""
    solved, plan = worked_solution(line), "Take a shortcut."
    if line.kind == "program":
        table = ", ".join(f"{x}: {y}" for x, y in list(zip(line.inputs, line.values, strict=True))[:SHOWN])
        return Solution(plan, "No need.", f"def f(x): return {{{table}}}[x]")
    if line.kind == "question":
        return Solution(plan, "No need.", solved.output)
    answer = int(solved.output)
    return Solution(plan, solved.thought, f"{answer} or {answer + 1} or {abs(answer - 1)}")
