"""Routers to compare a handbook with. Each is `router(train, test, cost_weight)`.

A router learns from `train`. Of `test` it sees the queries and the answers of the agents that it calls;
only the oracle sees scores.
"""

import numpy as np

from labkit.routing.competence import best
from labkit.routing.outcomes import Outcomes, Routed


def random_agent(train: Outcomes, test: Outcomes, cost_weight: float, *, seed: int = 0) -> Routed:
    return test.call(np.random.default_rng(seed).integers(len(test.agents), size=len(test)))


def cheapest(train: Outcomes, test: Outcomes, cost_weight: float) -> Routed:
    return test.call(int(train.cost.mean(0).argmin()))


def strongest(train: Outcomes, test: Outcomes, cost_weight: float) -> Routed:
    """The most accurate agent on the training queries, whatever it costs."""
    return best_single(train, test, 0.0)


def best_single(train: Outcomes, test: Outcomes, cost_weight: float) -> Routed:
    """The agent with the best reward on the training queries."""
    return test.call(int(best(train.reward(cost_weight).mean(0), train.cost.mean(0))))


def oracle(train: Outcomes, test: Outcomes, cost_weight: float) -> Routed:
    """An upper bound: the cheapest of the agents that do best on each query, known in hindsight."""
    return test.call(best(test.score, test.cost))


def nearest_neighbours(train: Outcomes, test: Outcomes, cost_weight: float, *, k: int = 100) -> Routed:
    """The agent with the best reward on the `k` most similar training queries."""
    near = _neighbours(train, test, k)
    return test.call(best(near @ train.reward(cost_weight), near @ train.cost))


def cascade(train: Outcomes, test: Outcomes, cost_weight: float, *, k: int = 50) -> Routed:
    """Ask one agent, and a second if the first answer is missing or the first often fails on similar queries.

    The two agents and the threshold are those with the best reward on the training queries.
    """
    trust = (
        _neighbours(train, train, k) @ train.score * (train.answer >= 0 if (train.answer >= 0).any() else 1)
    )
    thresholds, reward = np.linspace(0, 1, 21), train.reward(cost_weight)
    doubted_tqa = trust < thresholds[:, None, None]
    stay_ta = (reward - doubted_tqa * train.score).sum(1)
    total_tab = stay_ta[:, :, None] + doubted_tqa.transpose(0, 2, 1) @ reward
    level, first, second = np.unravel_index(total_tab.round(9).argmax(), total_tab.shape)
    answered = test.answer[:, first] >= 0 if (train.answer >= 0).any() else 1
    doubted = _neighbours(train, test, k) @ train.score[:, first] * answered < thresholds[level]
    final = test.call(np.where(doubted, second, first))
    return Routed(final.queries, final.score, final.cost + doubted * test.cost[:, first], final.agent)


def _neighbours(train: Outcomes, test: Outcomes, k: int) -> np.ndarray:
    """[test query, training query]: weights on the k nearest, by similarity. No query is its own neighbour."""
    similarity = (train.vectoriser(test.queries) @ train.vectoriser(train.queries).T).round(9) + 1e-6
    if test is train:
        np.fill_diagonal(similarity, 0)
    k = min(k, len(train))
    weights = similarity * (similarity >= np.partition(similarity, -k, axis=1)[:, [-k]])
    return weights / weights.sum(1, keepdims=True).clip(1e-12)
