"""Recursive Learnability: reward the Proposer for tasks on which the Director sometimes succeeds.

Departs from the paper: the Proposer is a log-linear policy over a task's words, not a language model.
"""

import math
import re
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax
from sklearn.feature_extraction import FeatureHasher
from sklearn.preprocessing import normalize

from labkit.tasks import Task

_PRIOR_WEIGHT = 2
_NO_SPREAD_REWARD = -0.2
_MOST_NATS = 4.0


def learnability(p: float) -> float:
    """4p(1 − p): 1 at even odds, and 0 where success is certain or impossible."""
    if not np.all((np.asarray(p) >= 0) & (np.asarray(p) <= 1)):
        raise ValueError(f"A success rate runs from 0 to 1, not {p!r:.80}.")
    return 4 * p * (1 - p)


def check_outcomes(*arms: Sequence[float]) -> None:
    if any(outcome not in (0, 1) for arm in arms for outcome in arm):
        raise ValueError(f"Outcomes must be 0 or 1, not {arms!r:.80}.")


def proposer_reward(hidden: Sequence[float], visible: Sequence[float], *, prior_mean: float = 0.5) -> float:
    """From one group's outcomes with a card hidden and visible. Success only with the card counts half."""
    check_outcomes(hidden, visible)
    if not len(hidden) + len(visible) or not 0 <= prior_mean <= 1:
        raise ValueError("A group needs at least one outcome, and prior_mean runs from 0 to 1.")
    if len({*hidden, *visible}) == 1:
        return _NO_SPREAD_REWARD
    arm, weight = (hidden, 1.0) if any(hidden) else (visible, 0.5)
    return weight * learnability(float(sum(arm) + _PRIOR_WEIGHT * prior_mean) / (len(arm) + _PRIOR_WEIGHT))


class Proposer:
    """Picks two tasks from a random list. It starts uniform, and a KL term keeps it near that."""

    def __init__(
        self, tasks: Sequence[Task], *, listed: int = 8, learning_rate: float = 0.5, kl_weight: float = 0.5
    ) -> None:
        if len(tasks) < 2 or listed < 2:
            raise ValueError("The Proposer needs at least two tasks, and lists of at least two.")
        self.tasks, self.listed = list(tasks), min(listed, len(tasks))
        self.learning_rate, self.kl_weight = learning_rate, kl_weight
        # Its words let what is learnt carry to similar tasks; its id tells it from them.
        features = [[*set(re.findall(r"[^\W\d]+", t.prompt.lower())), *[f"#{t.id}"] * 2] for t in tasks]
        self._features_tf = normalize(FeatureHasher(4096, input_type="string").transform(features))
        self.weights_f = np.zeros(4096)

    def logits(self) -> np.ndarray:
        return self._features_tf @ self.weights_f

    def propose(self, pairs: int, rng: np.random.Generator) -> list[tuple[np.ndarray, int, int]]:
        """(list, first, second), as indices of tasks. The two draws are independent, so they may be equal."""
        logit_t = self.logits()
        lists = [rng.choice(len(self.tasks), self.listed, replace=False) for _ in range(pairs)]
        drawn = [rng.choice(offered, 2, p=softmax(logit_t[offered])).tolist() for offered in lists]
        return [(offered, a, b) for offered, (a, b) in zip(lists, drawn, strict=True)]

    def update(self, proposals: Sequence[tuple[np.ndarray, int, int]], rewards: Sequence[float]) -> float:
        """One gradient step on −A·log(π(a)/π(b)) + KL. `rewards` has a's and then b's, pair after pair.

        Returns the advantages' RMS, by which they were divided. The optimum is π ∝ exp(R / (kl_weight·RMS)).
        """
        advantage_p = np.subtract(rewards[::2], rewards[1::2]) / 2
        scale = math.sqrt(np.mean(advantage_p**2))
        logit_t, gradient_t = self.logits(), np.zeros(len(self.tasks))
        for (offered, a, b), advantage in zip(proposals, advantage_p / (scale or 1), strict=True):
            if np.sign(advantage) * (logit_t[a] - logit_t[b]) < _MOST_NATS:
                gradient_t[a] -= advantage
                gradient_t[b] += advantage
            chance = softmax(logit_t[offered])
            gradient_t[offered] += self.kl_weight * chance * (logit_t[offered] - chance @ logit_t[offered])
        self.weights_f -= self.learning_rate * self._features_tf.T @ gradient_t / len(proposals)
        return scale
