import numpy as np
import pytest
from scipy.special import softmax

from labkit import Task, learnability, proposer_reward
from labkit.selfplay import Proposer

TASKS = [Task(word, word, "") for word in ("alpha", "beta", "gamma", "delta")]


@pytest.mark.parametrize(
    ("hidden", "visible", "reward"),
    [
        ([0, 0, 0], [0, 0], -0.2),
        ([1, 1, 1], [1, 1], -0.2),
        ([1, 0, 0], [0, 0], 0.96),
        ([1, 1, 0], [1, 1], 0.96),
        ([1, 1, 1], [1, 0], 0.64),
        ([0, 0, 0], [1, 0], 0.5),
        ([0, 0, 0], [1, 1], 0.375),
    ],
)
def test_the_papers_table_of_rewards(hidden, visible, reward):
    assert proposer_reward(hidden, visible) == pytest.approx(reward)
    assert proposer_reward(np.array(hidden, bool), np.array(visible, float)) == pytest.approx(reward)


def test_the_prior_counts_as_two_rollouts():
    assert proposer_reward([1, 0, 0], [0, 0], prior_mean=0.1) == pytest.approx(4 * 0.24 * 0.76)


def test_learnability_is_twice_the_chance_that_two_rollouts_differ():
    outcomes = np.random.default_rng(0).random((2, 200_000)) < 0.3
    assert learnability(0.3) == pytest.approx(2 * np.mean(outcomes[0] != outcomes[1]), abs=0.01)


def test_bad_input_is_refused():
    for mistake in (
        lambda: learnability(1.1),
        lambda: proposer_reward([0.5], [1]),
        lambda: proposer_reward([], []),
    ):
        with pytest.raises(ValueError):
            mistake()


def train(proposer, reward_t, steps):
    rng, seen = np.random.default_rng(0), []
    for _ in range(steps):
        proposals = proposer.propose(48, rng)
        scale = proposer.update(proposals, [reward_t[task] for _, *pair in proposals for task in pair])
        seen.append((scale, softmax(proposer.logits())))
    return [np.mean(column, 0) for column in zip(*seen[steps // 2 :], strict=True)]


@pytest.mark.parametrize("kl_weight", [2.0, 4.0])
def test_the_proposer_settles_at_the_gibbs_optimum(kl_weight):
    reward_t = np.array([-0.2, 0.3, 0.6, 0.96])
    scale, learnt_t = train(Proposer(TASKS, kl_weight=kl_weight, learning_rate=0.2), reward_t, 200)
    assert learnt_t == pytest.approx(softmax(reward_t / (kl_weight * scale)), abs=0.015)
    assert learnt_t[3] > 2 * learnt_t[0]


def test_a_pair_stops_at_four_nats():
    proposer = Proposer(TASKS[:2], kl_weight=0, learning_rate=0.1)
    for _ in range(100):
        proposer.update([(np.array([0, 1]), 0, 1)], [1.0, 0.0])
    assert 4 <= -np.diff(proposer.logits())[0] < 4.3
