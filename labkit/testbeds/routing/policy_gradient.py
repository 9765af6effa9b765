"""The reinforcement-learning baseline: a router trained on the rewards of its own choices.

Departs from Router-R1: the policy is a linear softmax over the query's words and not a language model,
and it makes one call. Like Router-R1, it learns from groups of sampled rollouts and pays for each.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import softmax

from labkit.routing.outcomes import Outcomes, Routed, features


@dataclass(frozen=True)
class Checkpoint:
    """The policy so far, and what its rollouts have cost."""

    train: Outcomes
    weights_fa: np.ndarray
    dollars: float

    def route(self, test: Outcomes) -> Routed:
        return test.call((_features(self.train, test) @ self.weights_fa).argmax(1))


def gradient(
    features_bf: np.ndarray, policy_ba: np.ndarray, actions_bg: np.ndarray, rewards_bg: np.ndarray
) -> np.ndarray:
    """REINFORCE with a leave-one-out baseline: an unbiased estimate of the gradient of the mean reward."""
    group = rewards_bg.shape[1]
    advantage_bg = (rewards_bg - rewards_bg.mean(1, keepdims=True)) * group / (group - 1)
    score_bga = np.eye(policy_ba.shape[1])[actions_bg] - policy_ba[:, None]
    return features_bf.T @ np.einsum("bg,bga->ba", advantage_bg, score_bga) / advantage_bg.size


def train_policy(
    train: Outcomes,
    cost_weight: float,
    *,
    steps: int = 256,
    batch: int = 32,
    group: int = 4,
    learning_rate: float = 0.03,
) -> Iterator[Checkpoint]:
    """Train with Adam, and yield the policy after every step."""
    rng = np.random.default_rng(train.seed)
    features_qf, reward_qa = _features(train, train), train.reward(cost_weight)
    weights_fa, mean, square = np.zeros((3, features_qf.shape[1], len(train.agents)))
    dollars = 0.0
    for step in range(1, steps + 1):
        rows = rng.integers(len(train), size=batch)
        policy_ba = softmax(features_qf[rows] @ weights_fa, axis=1)
        actions_bg = (rng.random((batch, group, 1)) > policy_ba.cumsum(1)[:, None, :-1]).sum(2)
        slope = gradient(features_qf[rows], policy_ba, actions_bg, reward_qa[rows[:, None], actions_bg])
        mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
        weights_fa = weights_fa + learning_rate * mean / (1 - 0.9**step) / (
            np.sqrt(square / (1 - 0.999**step)) + 1e-3
        )
        dollars += train.cost[rows[:, None], actions_bg].sum()
        yield Checkpoint(train, weights_fa, dollars)


def policy_gradient(train: Outcomes, test: Outcomes, cost_weight: float, *, steps: int = 256) -> Routed:
    """The trained policy's likeliest agent for each query."""
    return _trained(train, cost_weight, steps).route(test)


@lru_cache(maxsize=256)
def _trained(train: Outcomes, cost_weight: float, steps: int) -> Checkpoint:
    return deque(train_policy(train, cost_weight, steps=steps), maxlen=1)[0]


def _features(train: Outcomes, table: Outcomes) -> np.ndarray:
    return np.column_stack([features(train, table), np.ones(len(table))])
