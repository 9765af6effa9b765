"""A language model as orchestrator: it names skills from contrasts, recognises them, and picks modes.

Departs from the paper: the model picks among the handbook's entries by constrained choice, and a skill's
weight is its share of `votes` samples. Small models cannot write weights themselves.
"""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from labkit.engine import Call, Engine, Episode, Message, Reply, run_episodes
from labkit.routing.evidence import modes_of
from labkit.routing.handbook import Handbook
from labkit.routing.pool import Choice, Decide, Pool, State
from labkit.routing.skills import Skill, leaves, terms
from labkit.tasks.logs.columns import DEFAULT_MODE
from labkit.tasks.prompting import chat

_EXCERPT = 600  # characters of a query or a run that a prompt shows


class Orchestrator:
    def __init__(self, engine: Engine, *, votes: int = 1) -> None:
        self.engine, self.votes = engine, votes

    def discover(self, parent: Skill, queries: Sequence[str], log: pl.DataFrame, count: int) -> list[Skill]:
        """Show the model a failed and a successful run on the same query, and have it name the difference."""
        contrasts = _contrasts(parent.mode, queries, log)
        groups = _typical(list(contrasts), count)
        if parent.parent and len(groups) < 2:
            return []
        prompts = [chat(__package__, "discover", contrasts[group[0]]) for group in groups]
        replies = [reply for [reply] in self.engine.generate(prompts, max_tokens=28, stop="\n")]
        if replies and all(reply.missing for reply in replies):
            raise RuntimeError(f"The orchestrator could name no skill. {replies[0].error}")
        skills = []
        for group, reply in zip(groups, replies, strict=True):
            name, _, description = reply.text.partition(":")
            if name := " ".join(re.findall(r"[\w-]+", name.lower())[:4]):
                words = sorted(frozenset.intersection(*map(terms, group)) or terms(group[0]))
                indicators = dict.fromkeys(words, round(max(len(words), 1) ** -0.5, 5))
                example = (group[0][:_EXCERPT],)
                skills.append(Skill(name, parent.mode, parent.name, description.strip(), indicators, example))
        return skills

    def recognise(self, skills: Sequence[Skill], queries: Sequence[str]) -> np.ndarray:
        modes = {skill.mode for skill in skills}
        named = run_episodes(self._name_skills(skills, query, modes) for query in queries)
        return np.array([weights for weights, _ in named])

    def with_handbook(self, handbook: Handbook, *, cost_weight: float = 0.0) -> Decide:
        """The model names the mode and the skills; the handbook picks the agent."""

        def decide(state: State, modes: Sequence[str]) -> Episode[Choice]:
            weights, replies = yield from self._name_skills(handbook.skills, state.text, set(modes))
            shares = {
                m: weights[[skill.mode == m for skill in handbook.skills]].sum() for m in reversed(modes)
            }
            mode = max(shares, key=shares.__getitem__)
            return Choice(
                mode, handbook.agents[handbook.choose(weights[None], cost_weight, mode)[0]], replies
            )

        return decide

    def without_handbook(self, pool: Pool) -> Decide:
        """The model picks the mode and the agent from their descriptions, after an example of each mode."""

        def decide(state: State, modes: Sequence[str]) -> Episode[Choice]:
            options = {f"{mode}: {agent}": (mode, agent) for mode in modes for agent in pool.agents[mode]}
            prompt = chat(
                __package__, "unaided", state.text, models=", ".join(pool.models), strongest=pool.strongest
            )
            replies = yield self._vote(prompt, list(options))
            votes = [options[reply.text] for reply in replies if not reply.missing]
            return Choice(*max(votes, key=votes.count, default=(DEFAULT_MODE, pool.strongest)), replies)

        return decide

    def _name_skills(
        self, skills: Sequence[Skill], text: str, modes: set[str]
    ) -> Episode[tuple[np.ndarray, list[Reply]]]:
        labels = {
            s: f"{skills[s].mode}: {skills[s].name if skills[s].parent else 'general'}"
            for s in leaves(skills)
        }
        options = {label: s for s, label in labels.items() if skills[s].mode in modes}
        weights = np.zeros(len(skills))
        if len(options) == 1:
            weights[list(options.values())] = 1
            return weights, []
        entries = "\n".join(f"- {label}. {skills[s].description}".strip() for s, label in labels.items())
        *opening, question = chat(__package__, "recognise", text, handbook=entries)
        for s, label in labels.items():
            for example in skills[s].examples:
                opening += [{"role": "user", "content": example}, {"role": "assistant", "content": label}]
        replies = yield self._vote([*opening, question], list(options))
        votes = [options[reply.text] for reply in replies if not reply.missing]
        np.add.at(weights, votes, 1 / max(len(votes), 1))
        return weights, replies

    def _vote(self, prompt: list[Message], choices: list[str]) -> Call:
        temperature = 0.0 if self.votes == 1 else 0.7
        return Call(
            self.engine, prompt, n=self.votes, temperature=temperature, choices=choices, max_tokens=32
        )


def _contrasts(mode: str, queries: Sequence[str], log: pl.DataFrame) -> dict[str, str]:
    """For each query on which this mode did better than another run, the two runs side by side.

    A tool gets the credit only where it beat answering directly.
    """
    shown = pl.col("answer").fill_null("nothing") if "answer" in log.columns else pl.col("agent")
    runs = log.with_columns(mode=modes_of(log), shown=shown).filter(pl.col("query").is_in(list(queries)))
    contrasts = {}
    for (query,), rows in runs.sort("cost", "agent").group_by("query", maintain_order=True):
        own = [row for row in rows.to_dicts() if row["mode"] == mode]
        direct = [row for row in rows.to_dicts() if row["mode"] == DEFAULT_MODE] or own
        won = max(own, key=lambda row: row["outcome"])
        lost = (min if mode == DEFAULT_MODE or direct is own else max)(direct, key=lambda row: row["outcome"])
        if won["outcome"] > lost["outcome"]:
            parts = [
                ("Task", query),
                ("Failed run", lost["shown"]),
                (f"Successful run ({mode})", won["shown"]),
            ]
            contrasts[str(query)] = "\n".join(f"{label}: {text!s:.{_EXCERPT}}" for label, text in parts)
    return dict(sorted(contrasts.items()))


def _typical(queries: list[str], count: int) -> list[list[str]]:
    """Up to `count` groups of similar queries, largest first, each led by its most typical one."""
    words = {query: terms(query) for query in queries}
    left = queries[:: len(queries) // 200 + 1]
    groups: list[list[str]] = []
    while left and len(groups) < count:
        near = {
            a: [b for b in left if 2 * len(words[a] & words[b]) >= len(words[a] | words[b])] for a in left
        }
        leader = max(left, key=lambda query: len(near[query]))
        groups.append([leader, *(query for query in near[leader] if query != leader)])
        left = [query for query in left if query not in near[leader]]
    return groups
