"""Frozen models with tools, and the executor that runs agent graphs on them.

Graphs advance together, so their calls share batches, and no agent does the same piece of work twice.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import polars as pl

from labkit.engine import Engine, Episode, run_episodes
from labkit.selfplay.graph import Agent, Graph, Rules
from labkit.selfplay.plans import describe
from labkit.selfplay.roles import ROLES, Job, Work
from labkit.tasks import PassageSearch, Task
from labkit.tasks.rollouts import judge


@dataclass(eq=False)
class Workers:
    """`models` are named as the Director knows them; a new agent gets the first.

    `choose_model(task, agent)` has the last word on which of them an agent uses.
    """

    models: Mapping[str, Engine]
    _: KW_ONLY
    search: PassageSearch = field(default_factory=PassageSearch)
    choose_model: Callable[[Task, Agent], str] = lambda _task, agent: agent.model
    answer_tokens: int = 8
    code_tokens: int = 40

    def __post_init__(self) -> None:
        self._done: dict[tuple[Any, ...], Work] = {}
        self._grades: dict[tuple[Any, ...], tuple[float, str]] = {}

    def rules(self, *, max_agents: int = 6, max_edits: int = 24) -> Rules:
        return Rules(tuple(ROLES), tuple(self.models), max_agents, max_edits)

    def run(self, jobs: Sequence[tuple[Task, Graph]]) -> pl.DataFrame:
        """One record for each (task, graph). Its tokens are nominal: remembered work counts in full."""
        if not jobs or not all(graph.finished for _, graph in jobs):
            raise ValueError("Workers need at least one job, and every graph must be finished.")
        records = run_episodes(self.episode(task, graph) for task, graph in jobs)
        return pl.DataFrame(records).with_columns(pl.col("score").fill_nan(None))

    def episode(self, task: Task, graph: Graph) -> Episode[dict[str, Any]]:
        """In each layer, agents work on what they were sent, and those who review each other work again."""
        latest: dict[str, Work] = {}
        spent: list[Work] = []
        for layer in sorted({agent.layer for agent in graph.agents}):
            agents = [agent for agent in graph.agents if agent.layer == layer]
            sent = {
                a: tuple(latest[s.name].note for s in graph.senders(a) if s.layer < layer) for a in agents
            }
            for agent in agents:
                latest[agent.name] = yield from self._work(task, agent, sent[agent])
                spent.append(latest[agent.name])
            drafts = dict(latest)
            for agent in agents:
                if peers := [sender for sender in graph.senders(agent) if sender.layer == layer]:
                    notes = (*sent[agent], *(drafts[a.name].note for a in (agent, *peers)))
                    latest[agent.name] = yield from self._work(task, agent, tuple(dict.fromkeys(notes)))
                    spent.append(latest[agent.name])
        replies = [reply for work in spent for reply in work.replies]
        final = latest[graph.output or ""]
        score, status = (float("nan"), "error") if any(w.failed for w in spent) else self._grade(task, final)
        return (
            {"task": task.id, "family": task.family, "plan": describe(graph), "agents": len(graph.agents)}
            | {"reply": final.answer, "score": score, "status": status}
            | {"input_tokens": sum(reply.input_tokens for reply in replies)}
            | {"output_tokens": sum(reply.output_tokens for reply in replies)}
        )

    def _work(self, task: Task, agent: Agent, notes: tuple[str, ...]) -> Episode[Work]:
        model = self.choose_model(task, agent)
        key = task, agent.role, model, agent.instruction, notes
        if not (work := self._done.get(key)):
            limits = self.answer_tokens, self.code_tokens
            job = Job(task, notes, agent.instruction, self.models[model], self.search, *limits)
            work = yield from ROLES[agent.role](job)
            if not work.failed:
                self._done[key] = work
        return work

    def _grade(self, task: Task, work: Work) -> tuple[float, str]:
        reply = replace(work.replies[-1], text=work.answer)
        if (key := (task, reply.text, reply.status)) not in self._grades:
            self._grades[key] = judge(task, reply, next(iter(self.models.values())).cache)
        return self._grades[key]
