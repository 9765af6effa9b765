from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import softmax
from sklearn.neighbors import KNeighborsRegressor

from labkit import Handbook
from labkit.routing import Outcomes, Voting
from labkit.testbeds.routing import baselines
from labkit.testbeds.routing.baselines import voting
from labkit.testbeds.routing.policy_gradient import gradient, policy_gradient

LEARNERS = [
    baselines.strongest,
    baselines.best_single,
    baselines.nearest_neighbours,
    baselines.cascade,
    voting,
    policy_gradient,
]


@pytest.fixture
def split(specialists):
    return Outcomes.from_log(specialists).split(0, test=20, development=30)


def test_development_queries_are_never_tested_and_no_query_is_on_both_sides(split):
    train, test = split
    assert test.ids.min() >= 30
    assert sorted([*train.ids, *test.ids]) == list(range(80))


@pytest.mark.parametrize("router", LEARNERS)
def test_no_router_sees_the_test_scores(split, router):
    train, test = split
    blind = replace(test, score=1 - test.score)
    assert router(train, test, 0.01).agent.tolist() == router(train, blind, 0.01).agent.tolist()


@pytest.mark.parametrize(
    "router", [baselines.nearest_neighbours, baselines.cascade, policy_gradient, baselines.oracle]
)
def test_adaptive_routers_find_the_specialists(split, router):
    routed = router(*split, 0.01, **({"k": 10} if router is baselines.cascade else {}))
    assert routed.score.mean() == 1
    assert routed.cost.max() <= 2


def test_fixed_routers(split):
    assert set(baselines.strongest(*split, 1.0).agent) == {"generalist"}
    assert set(baselines.best_single(*split, 1.0).cost) == set(baselines.cheapest(*split, 0).cost) == {1.0}


def test_neighbours_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    queries = [" ".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 12)) for _ in range(90)]
    table = Outcomes(
        np.arange(90), queries, list("abc"), rng.random((90, 3)), np.zeros((90, 3)), np.zeros((90, 3))
    )
    train, test = table[:60], table[60:]
    peer = KNeighborsRegressor(5, metric="cosine", weights=lambda distance: 1 - distance)
    expected = peer.fit(train.vectoriser(train.queries), train.score).predict(train.vectoriser(test.queries))
    assert (
        baselines.nearest_neighbours(train, test, 0, k=5).agent.tolist()
        == test.call(expected.argmax(1)).agent.tolist()
    )


def test_the_policy_gradient_is_unbiased():
    rng = np.random.default_rng(0)
    features, weights, reward = rng.normal(size=(1, 2)), rng.normal(size=(2, 3)), rng.random(3)
    policy = softmax(features @ weights, axis=1)
    groups = [np.array([group]) for group in product(range(3), repeat=3)]
    expected = sum(
        policy[0, group].prod() * gradient(features, policy, group, reward[group]) for group in groups
    )
    numeric = approx_fprime(weights.ravel(), lambda w: softmax(features @ w.reshape(2, 3))[0] @ reward)
    np.testing.assert_allclose(expected.ravel(), numeric, atol=1e-6)


def test_voting_pays_for_the_third_agent_only_on_disagreement():
    answers = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [-1, -1, 0], [0, 0, 1], [0, 0, 0]])
    costs = np.tile([1.0, 2.0, 20.0], (6, 1))
    table = Outcomes(np.arange(6), list("uvwxyz"), list("abc"), (answers == 0) * 1.0, costs, answers)
    routed = voting(table, table, 0.001)
    assert routed.cost.tolist() == [3, 23, 23, 23, 3, 3]
    assert routed.score.tolist() == [1] * 6


def test_a_handbook_lets_voting_differ_by_skill(split):
    train, test = split
    assert Voting(train, Handbook.fit(train.log), prior=1).route(test, 0.01).reward(0.01) > voting(
        *split, 0.01
    ).reward(0.01)


@pytest.mark.parametrize("budget", [0.6, 1.2, 1.6, 9.0])
def test_voting_within_a_budget_equals_trying_every_plan(budget):
    rng = np.random.default_rng(0)
    answers = (rng.random((200, 4)) > [0.6, 0.65, 0.7, 0.8]) * rng.integers(1, 9, (200, 4))
    costs = np.tile([0.3, 0.4, 0.7, 1.5], (200, 1))
    table = Outcomes(np.arange(200), ["q"] * 200, list("abcd"), (answers == 0) * 1.0, costs, answers)
    plans = [(table.score[:, a].mean(), costs[0, a]) for a in range(4)]
    for a, b, c in permutations(range(4), 3):
        differ = answers[:, a] != answers[:, b]
        plans.append(
            (
                np.where(differ, table.score[:, c], table.score[:, a]).mean(),
                costs[0] @ np.bincount([a, b, c], [1, 1, differ.mean()], 4),
            )
        )
    routed = Voting(table).route_within(table, budget)
    assert routed.cost.mean() <= budget
    assert routed.score.mean() == pytest.approx(max(score for score, cost in plans if cost <= budget))
