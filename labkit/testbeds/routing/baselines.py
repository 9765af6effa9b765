"""Routers to compare a handbook with. Each is `router(train, test, cost_weight)`.

A router learns from `train`. Of `test` it sees the queries and the answers of the agents that it calls;
only the oracle sees scores.
"""

from functools import lru_cache

import numpy as np

from labkit.routing.agreement import Voting
from labkit.routing.competence import best
from labkit.routing.outcomes import Outcomes, Routed, features


def random_agent(train: Outcomes, test: Outcomes, cost_weight: float) -> Routed:
    return test.call(np.random.default_rng(train.seed).integers(len(test.agents), size=len(test)))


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


def nearest_neighbours(
    train: Outcomes, test: Outcomes, cost_weight: float, *, k: int | None = None
) -> Routed:
    """The agent with the best reward on the `k` most similar training queries: a quarter, or at least 30."""
    score, cost = _neighbours(train, test, k or max(30, len(train) // 4))
    return test.call(best(score - cost_weight * cost, cost))


def voting(train: Outcomes, test: Outcomes, cost_weight: float) -> Routed:
    """Ask two agents, and a third only if they disagree: the same three for every query."""
    return _plain_voting(train).route(test, cost_weight)


def cascade(train: Outcomes, test: Outcomes, cost_weight: float, *, k: int = 50) -> Routed:
    """Ask one agent, and a second if the first answer is missing or the first often fails on similar queries.

    The two agents and the threshold are those with the best reward on the training queries.
    """
    trust = _neighbours(train, train, k)[0] * (train.answer >= 0 if (train.answer >= 0).any() else 1)
    thresholds, reward = np.linspace(0, 1, 21), train.reward(cost_weight)
    doubted_tqa = trust < thresholds[:, None, None]
    stay_ta = (reward - doubted_tqa * train.score).sum(1)
    total_tab = stay_ta[:, :, None] + doubted_tqa.transpose(0, 2, 1) @ reward
    level, first, second = np.argwhere(total_tab >= total_tab.max() - 1e-9)[0]
    answered = test.answer[:, first] >= 0 if (train.answer >= 0).any() else 1
    doubted = _neighbours(train, test, k)[0][:, first] * answered < thresholds[level]
    final = test.call(np.where(doubted, second, first))
    return Routed(final.queries, final.score, final.cost + doubted * test.cost[:, first], final.agent)


# A sweep over λ asks for these again and again.
_plain_voting = lru_cache(maxsize=32)(Voting)


@lru_cache(maxsize=64)
def _neighbours(train: Outcomes, test: Outcomes, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each agent's score and cost on the k nearest training queries, weighted by similarity."""
    similarity = (features(train, test) @ features(train, train).T).round(9) + 1e-6
    if test is train:  # no query is its own neighbour
        np.fill_diagonal(similarity, 0)
    k = min(k, len(train))
    weights = similarity * (similarity >= np.partition(similarity, -k, axis=1)[:, [-k]])
    weights /= weights.sum(1, keepdims=True).clip(1e-12)
    return weights @ train.score, weights @ train.cost
