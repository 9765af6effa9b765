"""Frozen models with tools, and the executor that runs agent graphs on them.

Graphs advance together, so their calls share batches, and no agent does the same piece of work twice.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import polars as pl

from labkit.engine import Engine, Episode, Reply, run_episodes
from labkit.selfplay.graph import Agent, Graph, Rules
from labkit.selfplay.plans import describe
from labkit.selfplay.roles import ROLES, Assignment, Work
from labkit.tasks import PassageSearch, Task
from labkit.tasks.rollouts import judge

# From an agent's engine, what it has seen, its draft and its roles so far to the role that it wants, if any.
Ask = Callable[[Engine, str, str, Sequence[str]], Episode[tuple[str, list[Reply]]]]


@dataclass(eq=False)
class Workers:
    """`models` are named as the Director knows them; a new agent gets the first.

    `choose_model(task, agent)` has the last word on which of them an agent uses.
    With `ask`, the output agent may ask for another role before it hands in. It gets it, and keeps its notes.
    """

    models: Mapping[str, Engine]
    _: KW_ONLY
    search: PassageSearch = field(default_factory=PassageSearch)
    choose_model: Callable[[Task, Agent], str] = lambda _task, agent: agent.model
    answer_tokens: int = 8
    code_tokens: int = 40
    ask: Ask | None = field(default=None, metadata={"optional": True})

    def __post_init__(self) -> None:
        self._done: dict[tuple[Any, ...], Work] = {}
        self._asked: dict[tuple[Any, ...], tuple[str, list[Reply]]] = {}
        self._grades: dict[tuple[Any, ...], tuple[float, str]] = {}

    def rules(self, *, max_agents: int = 6, max_edits: int = 24) -> Rules:
        return Rules(tuple(ROLES), tuple(self.models), max_agents, max_edits)

    def run(self, jobs: Sequence[tuple[Task, Graph]]) -> pl.DataFrame:
        """One record for each (task, graph). Its tokens are nominal: remembered work counts in full."""
        if not jobs or not all(graph.finished for _, graph in jobs):
            raise ValueError("Workers need at least one job, and every graph must be finished.")
        records = run_episodes(self.episode(task, graph) for task, graph in jobs)
        return pl.DataFrame(records).with_columns(pl.col("score").fill_nan(None))

    def try_models(self, jobs: Sequence[tuple[Task, Graph]]) -> pl.DataFrame:
        """A routing log whose modes are roles: each agent of each graph, on each model in turn.

        A graph that fails whichever model its agent has says nothing of the models. It is left out, unless
        that would leave its role with no record.
        """
        slots = [
            (task, graph.assign(agent.name, model), agent.role, model)
            for task, graph in jobs
            for agent in graph.agents
            for model in self.models
        ]
        ran = self.run([slot[:2] for slot in slots])
        log = pl.DataFrame({"query": task.prompt, "mode": role, "agent": m} for task, _, role, m in slots)
        log = log.with_columns(outcome=ran["score"], cost=ran["cost"])
        best, slot = pl.col("outcome").max(), pl.int_range(pl.len()) // len(self.models)
        return log.filter((best.over(slot) > 0) | (best.over("mode") == 0)).drop_nulls()

    def episode(self, task: Task, graph: Graph) -> Episode[dict[str, Any]]:
        """In each layer, agents work on what they were sent, and those who review each other work again."""
        latest: dict[str, Work] = {}
        spent: list[Work] = []
        heard: dict[str, tuple[str, ...]] = {}
        for layer in sorted({agent.layer for agent in graph.agents}):
            agents = [agent for agent in graph.agents if agent.layer == layer]
            for agent in agents:
                heard[agent.name] = tuple(
                    latest[s.name].note for s in graph.senders(agent) if s.layer < layer
                )
                latest[agent.name] = yield from self._work(task, agent, heard[agent.name])
                spent.append(latest[agent.name])
            drafts = dict(latest)
            for agent in agents:
                if peers := [sender for sender in graph.senders(agent) if sender.layer == layer]:
                    notes = (*heard[agent.name], *(drafts[a.name].note for a in (agent, *peers)))
                    heard[agent.name] = tuple(dict.fromkeys(notes))
                    latest[agent.name] = yield from self._work(task, agent, heard[agent.name])
                    spent.append(latest[agent.name])
        last = graph.output or ""
        revised, asked = yield from self._revise(task, graph[last], heard[last], latest[last])
        replies = [reply for work in (*spent, *revised) for reply in work.replies] + asked
        final, failed = [latest[last], *revised][-1], any(reply.missing for reply in replies)
        score, status = (float("nan"), "error") if failed else self._grade(task, final)
        return (
            {"task": task.id, "family": task.family, "plan": describe(graph), "agents": len(graph.agents)}
            | {"reply": final.answer, "score": score, "status": status}
            | {"input_tokens": sum(reply.input_tokens for reply in replies)}
            | {"output_tokens": sum(reply.output_tokens for reply in replies)}
            | {"cost": sum(reply.cost for reply in replies), "revisions": len(revised)}
        )

    def _revise(
        self, task: Task, agent: Agent, notes: tuple[str, ...], work: Work
    ) -> Episode[tuple[list[Work], list[Reply]]]:
        """The work done in each role that was asked for, and the replies that asked. No role comes twice."""
        had, revised, asked = [agent.role], [], []
        while self.ask and not work.failed:
            notes = tuple(dict.fromkeys([*notes, *([work.note] if agent.role != "answer" else [])]))
            model, seen = self.choose_model(task, agent), "\n".join([task.prompt, *notes])
            question = seen, work.replies[-1].text.strip(), tuple(had)
            if not (said := self._asked.get((model, *question))):
                said = yield from self.ask(self.models[model], *question)
                if all(not reply.missing for reply in said[1]):
                    self._asked[model, *question] = said
            asked += said[1]
            if (wanted := said[0]) in ("", *had):
                break
            if wanted not in ROLES:
                raise ValueError(f"An agent may ask for one of {list(ROLES)}, not {wanted!r}.")
            agent = replace(agent, role=wanted, instruction="")
            revised.append(work := (yield from self._work(task, agent, notes)))
            had.append(wanted)
        return revised, asked

    def _work(self, task: Task, agent: Agent, notes: tuple[str, ...]) -> Episode[Work]:
        model = self.choose_model(task, agent)
        key = task, agent.role, model, agent.instruction, notes
        if not (work := self._done.get(key)):
            limits = self.answer_tokens, self.code_tokens
            job = Assignment(task, notes, agent.instruction, self.models[model], self.search, *limits)
            work = yield from ROLES[agent.role](job)
            if not work.failed:
                self._done[key] = work
        return work

    def _grade(self, task: Task, work: Work) -> tuple[float, str]:
        reply = replace(work.replies[-1], text=work.answer)
        if (key := (task, reply.text, reply.status)) not in self._grades:
            self._grades[key] = judge(task, reply, next(iter(self.models.values())).cache)
        return self._grades[key]
