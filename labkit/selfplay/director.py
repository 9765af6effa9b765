"""The Director: a language model that reads a task and some cards, and builds a graph edit by edit."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from labkit.engine import Call, Engine, Episode, Message, Reply
from labkit.library import Skill
from labkit.selfplay.cards import card_for
from labkit.selfplay.graph import Graph, Rules
from labkit.selfplay.plans import plan_edits, random_plan
from labkit.tasks import Task
from labkit.tasks.prompting import chat

_NEXT = {"role": "user", "content": "Next"}


@dataclass(frozen=True)
class Design:
    graph: Graph
    edits: list[str]
    replies: list[Reply]


@dataclass(frozen=True)
class Director:
    """It can make only legal edits. `explain` spells out the edit language, for a model with no warm start.

    With `prompt_tokens`, it also writes each agent's prompt, in at most so many tokens.
    """

    engine: Engine
    rules: Rules
    explain: bool = False
    prompt_tokens: int = 0

    def design(
        self, task: Task, cards: Sequence[Skill] = (), *, temperature: float = 0.0, seed: int = 0
    ) -> Episode[Design]:
        messages, graph = opening(task, cards, self.rules, explain=self.explain), Graph(self.rules)
        edits, replies = [], []
        while not graph.finished:
            [reply] = yield Call(
                self.engine, messages, choices=graph.legal(), temperature=temperature, seed=seed
            )
            if reply.status == "error":
                raise RuntimeError(f"The Director could not go on with task {task.id}. {reply.error}")
            graph, messages = graph.apply(reply.text), [*messages, _said(reply.text)]
            edits.append(reply.text)
            replies.append(reply)
            if self.prompt_tokens and reply.text.startswith(("add", "prompt")):
                name = reply.text.split()[1]
                messages = [*messages, {"role": "user", "content": f"Write the prompt of agent {name}."}]
                [reply] = yield Call(
                    self.engine, messages, max_tokens=self.prompt_tokens, temperature=temperature, seed=seed
                )
                graph, messages = graph.instruct(name, reply.text.strip()), [*messages, _said(reply.text)]
                replies.append(reply)
            messages = [*messages, _NEXT]
        return Design(graph, edits, replies)


def opening(task: Task, cards: Sequence[Skill], rules: Rules, *, explain: bool = False) -> list[Message]:
    """The task's family is never shown."""
    lines = [f"Task: {task.prompt}", *(f"Card: {card.description} {card.body}" for card in cards)]
    name = "director_explained" if explain else "director"
    return chat(__package__, name, "\n".join(lines), models=", ".join(rules.models))


def demonstrations(
    tasks: Sequence[Task], rules: Rules, count: int, *, seed: int = 0
) -> Iterator[tuple[list[Message], str]]:
    """The turns of `count` episodes for a warm start, in which every plan is random, so none is taught.

    They teach the edits, and to follow the card that speaks of this kind of task, if there is one.
    """
    rng = random.Random(seed)
    for _ in range(count):
        task, plan = rng.choice(tasks), random_plan(rules, rng)
        others = [other for other in rng.sample(tasks, min(6, len(tasks))) if other.family != task.family]
        cards = [card_for(other, random_plan(rules, rng), rng) for other in others[: rng.randint(0, 2)]]
        if rng.random() < 0.75:
            cards.insert(rng.randint(0, len(cards)), card_for(task, plan, rng))
        messages = opening(task, cards, rules)
        for edit in _with_a_slip(plan_edits(plan, rules), rules, rng):
            yield messages, edit
            messages = [*messages, _said(edit), _NEXT]


def _with_a_slip(edits: list[str], rules: Rules, rng: random.Random) -> list[str]:
    """Now and then start with the wrong role and mend it, which shows the edits that no plan needs."""
    wrong, right = rng.choice(rules.roles), edits[0].split()[2]
    if rng.random() > 0.06 or wrong == right or len(edits) + 2 > rules.max_edits:
        return edits
    return [f"add A {wrong}", *rng.choice([[f"prompt A {right}"], ["delete A", edits[0]]]), *edits[1:]]


def _said(text: str) -> Message:
    return {"role": "assistant", "content": text}
