import numpy as np
import polars as pl
import pytest

TOPICS = {
    "algebra": "solve equation polynomial root quadratic factor",
    "poetry": "write poem sonnet rhyme verse stanza",
}


@pytest.fixture
def specialists():
    """A test log: each cheap specialist is right only on its topic, and a costly generalist on 9 in 10."""
    rng, rows = np.random.default_rng(0), []
    for number in range(80):
        topic = list(TOPICS)[number % 2]
        query = " ".join([*rng.choice(TOPICS[topic].split(), 4, replace=False), f"item{number}"])
        for agent, cost in {"algebra": 1.0, "poetry": 1.0, "generalist": 10.0}.items():
            right = number % 20 > 1 if agent == "generalist" else agent == topic
            rows.append((query, agent, float(right), cost, "right" if right else f"wrong {agent}"))
    return pl.DataFrame(rows, ["query", "agent", "outcome", "cost", "answer"], orient="row")
