"""Estimate how often each agent succeeds on each skill, and what it costs there.

Every array is [skill, agent]. A parent's counts include its children's.
"""

import numpy as np
from scipy.special import betaln, expit, logit, softmax

Tree = dict[int, list[int]]
_STRENGTHS = 2.0 ** np.arange(1, 9)[:, None, None]


def laplace(successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """The paper's estimate: the mean of Beta(1 + successes, 1 + failures)."""
    return (1 + successes) / (2 + trials)


def shrink(successes: np.ndarray, trials: np.ndarray, tree: Tree) -> np.ndarray:
    """Beyond the paper: centre each skill's Beta prior on its parent instead of on one half.

    The parent's estimate is first shifted by how much harder the skill is for all agents together. The
    prior's strength is averaged over 2 to 256 trials, each weighted by its beta-binomial likelihood, so
    skills on which agents really differ keep their differences.
    """
    estimate = laplace(successes, trials)
    for parent, children in tree.items():
        won, tried, above = successes[children], trials[children], estimate[parent]
        total = tried.sum(1, keepdims=True)
        expected = ((tried * above).sum(1, keepdims=True) + above.mean()) / (total + 1)
        # Agents share a query's difficulty, so one imagined query is one trial for each of them.
        agents = np.count_nonzero(trials[parent]) or 1
        observed = (won.sum(1, keepdims=True) + agents * expected) / (total + agents)
        prior = expit(logit(above) + logit(observed) - logit(expected)).clip(1e-6, 1 - 1e-6)
        alpha, beta = _STRENGTHS * prior, _STRENGTHS * (1 - prior)
        likelihood = (betaln(alpha + won, beta + (tried - won).clip(0)) - betaln(alpha, beta)).sum((1, 2))
        shrunk = np.tensordot(softmax(likelihood), (alpha + won) / (_STRENGTHS + tried), 1)
        # Success elsewhere must not outrank agents that were really tried here.
        untried = (tried < 0.5) & (tried.max(1, keepdims=True) >= 2)
        estimate[children] = np.where(untried, shrunk.clip(max=0.5), shrunk)
    return estimate


def mean_costs(dollars: np.ndarray, trials: np.ndarray, tree: Tree, *, by_skill: bool) -> np.ndarray:
    """Each mode's mean, as in the paper, or each skill's, with one imagined call at its parent's."""
    cost = dollars / trials.clip(1e-300)
    for parent, children in tree.items():
        cost[children] = (
            (dollars[children] + cost[parent]) / (trials[children] + 1) if by_skill else cost[parent]
        )
    return cost


def best(value: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The position of the highest value on the last axis. Ties go to the cheaper, then the earlier."""
    return np.where(value >= value.max(-1, keepdims=True) - 1e-12, cost, np.inf).argmin(-1)
