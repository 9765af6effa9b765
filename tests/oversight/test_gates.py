import random
from itertools import combinations, product

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import binomtest

from labkit import ReviewGate
from labkit.oversight import PHASES

PLACES = list(product(range(40), range(50)))


def selected(gate, phase):
    return {place for place in PLACES if gate.selects(*place, phase)}


def test_each_phase_is_reviewed_at_its_own_frequency():
    wanted = {"task": 0.1, "plan": 0.35, "thought": 1, "output": 0.8}
    gate = ReviewGate(wanted, seed=3)
    for phase in PHASES:
        assert binomtest(len(selected(gate, phase)), len(PLACES), wanted.get(phase, 0)).pvalue > 0.001


def test_a_higher_frequency_reviews_a_superset():
    chosen = [selected(ReviewGate(frequency), "plan") for frequency in (0, 0.1, 0.35, 0.8, 1)]
    assert all(lower < higher for lower, higher in combinations(chosen, 2))
    assert selected(ReviewGate({"plan": 0.35}), "plan") == chosen[2]


def test_phases_and_seeds_draw_independently():
    gates = [(ReviewGate(0.5), phase) for phase in PHASES] + [(ReviewGate(0.5, seed=1), "task")]
    for one, other in combinations([selected(*gate) for gate in gates], 2):
        assert binomtest(len(one & other), len(PLACES), 0.25).pvalue > 0.001


def test_a_draw_is_the_same_for_a_number_of_any_type():
    gate = ReviewGate(0.5, seed=np.int64(2))
    assert {(s, i) for s, i in PLACES if gate.selects(np.int64(s), np.int64(i), "task")} == selected(
        ReviewGate(0.5, seed=2), "task"
    )


@pytest.mark.parametrize("frequency", [-0.1, 35, float("nan"), {"exec": 0.5}, {"task": 2}])
def test_a_bad_frequency_is_refused(frequency):
    with pytest.raises(ValueError, match=r"from 0 to 1|A phase is one of"):
        ReviewGate(frequency)


def test_an_adapted_gate_keeps_its_budget_and_equals_water_filling():
    rng = random.Random(0)
    for _ in range(200):
        frequency, reviewed = rng.uniform(0.01, 0.99), {phase: rng.randrange(30) for phase in PHASES}
        flagged = {phase: rng.randint(0, count) for phase, count in reviewed.items()}
        rates = np.array([(flagged[phase] + 1) / (reviewed[phase] + 2) for phase in PHASES])
        level = brentq(lambda x, r, f: np.minimum(1, x * r).mean() - f, 0, 100, (rates, frequency))
        adapted = ReviewGate(frequency).toward(reviewed, flagged).frequency
        assert list(adapted.values()) == pytest.approx(np.minimum(1, level * rates))
