"""Beyond the paper: a second turn that checks agreement before escalating.

A plan (a, b, c) asks agents a and b. If their answers agree, that answer stands; if not, c decides. The
plan (a, a, a) is a single call. Plain voting picks one plan for all queries, and a handbook picks one for
each skill. Both go through the same code, so their difference is what the handbook adds.
"""

from itertools import combinations

import numpy as np

from labkit.routing.competence import best
from labkit.routing.handbook import Handbook
from labkit.routing.outcomes import Outcomes, Routed

MAX_AGENTS = 32  # plans grow with the cube of this


class Voting:
    """`prior` is how many queries' worth of the overall record each skill starts with."""

    def __init__(self, train: Outcomes, handbook: Handbook | None = None, *, prior: float = 100.0) -> None:
        agents = range(len(train.agents))
        if len(agents) > MAX_AGENTS:
            raise ValueError(f"Voting takes at most {MAX_AGENTS} agents, and the log has {len(agents)}.")
        triples = [(a, b, c) for a, b in combinations(agents, 2) for c in agents if c not in (a, b)]
        self.plans = np.array([(a, a, a) for a in agents] + triples)
        self.handbook = handbook
        _, score_qp, cost_qp = _play(train, *self.plans.T[:, None])
        weights_qs = self._weigh(train)
        self.share_s = weights_qs.mean(0)
        trials_s1 = weights_qs.sum(0)[:, None] + prior
        self.score_sp = (weights_qs.T @ score_qp + prior * score_qp.mean(0)) / trials_s1
        # Costs vary far less than scores, and shrinking them would hide which skills are costly.
        self.cost_sp = (weights_qs.T @ cost_qp + cost_qp.mean(0)) / (weights_qs.sum(0)[:, None] + 1)

    def route(self, test: Outcomes, cost_weight: float) -> Routed:
        """Each query follows the best plan, at this λ, of the skill that it needs most."""
        return self._follow(test, self._plans_at(cost_weight))

    def route_within(self, test: Outcomes, budget: float) -> Routed:
        """Follow the most accurate plans whose mean cost on the training queries is within the budget.

        A knapsack problem: take the smallest λ that fits, then spend what is left on the best single swaps.
        """
        skills = np.arange(len(self.share_s))
        plan_s = self.cost_sp.argmin(1)
        for cost_weight in np.geomspace(10, 1e-3, 100) / max(budget, 1e-12):
            if self.share_s @ self.cost_sp[skills, (plans := self._plans_at(cost_weight))] <= budget:
                plan_s = plans
        while True:
            score_s, cost_s = self.score_sp[skills, plan_s], self.cost_sp[skills, plan_s]
            affordable_sp = (
                self.share_s[:, None] * (self.cost_sp - cost_s[:, None]) <= budget - self.share_s @ cost_s
            )
            gain_sp = self.share_s[:, None] * (self.score_sp - score_s[:, None]) * affordable_sp
            if gain_sp.max() < 1e-9:
                return self._follow(test, plan_s)
            skill, plan = np.argwhere(gain_sp >= gain_sp.max() - 1e-12)[0]
            plan_s[skill] = plan

    def _plans_at(self, cost_weight: float) -> np.ndarray:
        return best(self.score_sp - cost_weight * self.cost_sp, self.cost_sp)

    def _follow(self, test: Outcomes, plan_s: np.ndarray) -> Routed:
        plans_q3 = self.plans[plan_s[self._weigh(test).argmax(1)]]
        agent, score, cost = (column[:, 0] for column in _play(test, *plans_q3.T[:, :, None]))
        return Routed(test.ids, score, cost, np.array(test.agents)[agent])

    def _weigh(self, outcomes: Outcomes) -> np.ndarray:
        return self.handbook.weigh(outcomes.queries) if self.handbook else np.ones((len(outcomes), 1))


def _play(table: Outcomes, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, ...]:
    """(final agent, score, cost) as [query, plan]. Two missing answers do not agree."""
    rows = np.arange(len(table))[:, None]
    agree = (a == b) | ((table.answer[rows, a] == table.answer[rows, b]) & (table.answer[rows, a] >= 0))
    final = np.where(agree, a, c)
    cost = table.cost[rows, a] + (a != b) * table.cost[rows, b] + ~agree * table.cost[rows, c]
    return final, table.score[rows, final], cost
