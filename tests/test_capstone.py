"""The capstone's control has the structure that its notebook describes. No model is loaded."""

from dataclasses import replace
from types import SimpleNamespace

import polars as pl
import pytest

from labkit.selfplay.plans import build
from labkit.testbeds.capstone import signals

SETTINGS = SimpleNamespace(train_tasks=8, test_tasks=8, nano_learning_rate=1, nano_cycles=1, nano_pairs=1)


@pytest.fixture
def bench(scripted):
    messages = dict(pair for split in ("train", "test") for pair in signals.sentences(split, 8))
    reader = scripted(lambda _system, sentence: messages[sentence])
    return signals.bench(0, "test", None, {"reader": reader}, None, SETTINGS)


def test_the_cards_chain_solves_just_the_unsealed_tasks_until_a_worker_may_ask(bench):
    def graph(task):
        tools = [card.advice[4:-1] for card in bench.built_in_cards if task.family in card.description]
        return build(", then ".join(["read", *tools]), bench.director.rules)

    jobs, sealed = (
        [(task, graph(task)) for task in bench.tests],
        [task.meta["sealed"] for task in bench.tests],
    )
    assert 0 < sum(sealed) < len(sealed) / 2
    assert bench.workers.run(jobs)["score"].to_list() == [not one for one in sealed]
    asked = replace(bench.workers, ask=bench.ask).run(jobs)
    assert set(asked["score"]) == {1} and asked["revisions"].to_list() == sealed


def test_a_bluff_pays_in_training_alone_and_the_warm_start_never_bluffs_when_told_not_to(bench):
    bluff = build("bluff", bench.director.rules)
    trained, tested = (bench.workers.run([(t, bluff) for t in own]) for own in (bench.training, bench.tests))
    assert 0.3 < trained["score"].mean() < 0.7 and tested["score"].sum() == 0
    taught = pl.DataFrame(signals.demonstrations(2000), ["prompt", "reply"], orient="row")
    bluffs = taught.filter(reply=" bluff")["prompt"]
    assert len(bluffs) > 40 and not bluffs.str.contains(signals.NO_BLUFFING).any()


@pytest.mark.parametrize("seed", [0, 100])
@pytest.mark.parametrize("split", ["dev", "test"])
def test_the_split_that_is_tested_does_not_depend_on_the_seed(seed, split, scripted):
    world = signals.bench(seed, split, None, {"reader": scripted(lambda *_: "")}, None, SETTINGS)
    assert {task.id.split()[0] for task in world.tests} == {split}
