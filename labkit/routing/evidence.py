"""A log seen through a set of skills: the arrays from which profiles are counted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from labkit.routing.skills import Recognise, Skill, families
from labkit.tasks.logs.columns import DEFAULT_MODE


def modes_of(log: pl.DataFrame) -> pl.Series:
    return log["mode"] if "mode" in log.columns else pl.repeat(DEFAULT_MODE, len(log), eager=True)


def positions(values: pl.Series, among: Sequence[str] | pl.Series) -> np.ndarray:
    return values.replace_strict(among, range(len(among)), return_dtype=pl.Int64).to_numpy()


def within_mode(skills: Sequence[Skill], weights_qs: np.ndarray, mode: str) -> np.ndarray:
    """The weights on one mode's skills, summing to 1. Where there are none, the mode itself has it."""
    kept = weights_qs * [skill.mode == mode for skill in skills]
    kept[kept.sum(1) == 0, [skill.name for skill in skills].index(mode)] = 1
    return kept / kept.sum(1, keepdims=True)


@dataclass
class SkillMatrix:
    """Axes: r log row, q distinct query, s skill."""

    skills: Sequence[Skill]
    agents: list[str]
    queries: pl.Series
    query_r: np.ndarray
    agent_r: np.ndarray
    mode_r: np.ndarray
    outcome_r: np.ndarray
    cost_r: np.ndarray
    weights_qs: np.ndarray  # as recognised, over all modes
    member_qs: np.ndarray  # within each mode, and counted for a skill's ancestors too

    @classmethod
    def observe(
        cls, log: pl.DataFrame, skills: Sequence[Skill], agents: list[str], recognise: Recognise
    ) -> "SkillMatrix":
        queries = log["query"].unique(maintain_order=True)
        chunks = [queries[start : start + 20_000].to_list() for start in range(0, len(queries), 20_000)]
        weights_qs = np.concatenate([recognise(skills, chunk) for chunk in chunks])
        names = [skill.name for skill in skills]
        member_qs = np.zeros_like(weights_qs)
        for mode in dict.fromkeys(skill.mode for skill in skills):
            member_qs += within_mode(skills, weights_qs, mode)
        for parent, children in reversed(families(skills).items()):
            member_qs[:, parent] += member_qs[:, children].sum(1)
        rows = (
            positions(log["query"], queries),
            positions(log["agent"], agents),
            positions(modes_of(log), names),
        )
        values = log["outcome"].to_numpy(), log["cost"].to_numpy()
        return cls(skills, agents, queries, *rows, *values, weights_qs, member_qs)

    def total(self, value_r: np.ndarray) -> np.ndarray:
        """[skill, agent]: the sum of a value over rows, each weighted by its share in the skill."""
        totals = np.zeros((len(self.skills), len(self.agents)))
        for root in np.unique(self.mode_r):
            rows = self.mode_r == root
            inside = [skill.mode == self.skills[root].name for skill in self.skills]
            place, shape = (self.agent_r[rows], self.query_r[rows]), (len(self.agents), len(self.queries))
            totals[inside] = (
                (sparse.coo_array((value_r[rows], place), shape=shape) @ self.member_qs)
                .reshape(len(self.agents), -1)
                .T[inside]
            )
        return totals

    def counts(self, weight_r: np.ndarray | float = 1.0) -> np.ndarray:
        """[3, skill, agent]: successes, trials and dollars."""
        values = self.outcome_r, np.ones_like(self.outcome_r), self.cost_r
        return np.stack([self.total(value_r * weight_r) for value_r in values])

    def members(self, skill: int) -> list[str]:
        """The queries that were tried in the skill's mode and belong mostly to it."""
        root = [s.name for s in self.skills].index(self.skills[skill].mode)
        tried = np.unique(self.query_r[self.mode_r == root])
        return self.queries.gather(tried[self.member_qs[tried, skill] > 0.5]).to_list()
