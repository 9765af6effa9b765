import random
from collections import Counter
from functools import partialmethod

import pytest
from tiny import build

from labkit import Engine, SkillLedger, Task
from labkit.engine import run_episodes
from labkit.library import Skill
from labkit.selfplay import Graph, Workers
from labkit.selfplay.cards import untried_plan, written_by
from labkit.selfplay.director import Director, demonstrations
from labkit.selfplay.graph import Rules
from labkit.selfplay.groups import Group, advantages, roll_out
from labkit.selfplay.loop import Method, self_play
from labkit.selfplay.plans import describe
from labkit.selfplay.shelf import Shelf, Trial
from labkit.training import Policy

TASKS = [Task(word, f"{word} task", word, family=f"secret{n}") for n, word in enumerate(["easy", "hard"])]
CARDS = [Skill("for-easy", "For easy.", "Use calculator."), Skill("for-any", "For a task.", "Use answer.")]
RULES = Rules(("answer", "calculator"), ("m",), 1, 3)


@pytest.fixture
def workers(server):
    """Scripted: only the `answer` role solves the easy task, and nothing solves the hard one."""
    server.respond = lambda _: "easy"
    return Workers({"m": Engine("m", base_url=server.url, cache=False)})


@pytest.fixture
def model(tmp_path):
    build(tmp_path / "model", sizes={"initializer_range": 0.05})
    return tmp_path / "model"


def test_only_the_tested_card_is_hidden_from_three_random_slots(model, workers):
    director, trial = Director(Engine(model, cache=False), RULES), Trial(TASKS[0], tuple(CARDS), "for-easy")
    slots = Counter()
    for group in roll_out(director, workers, [trial] * 40, random.Random(0)):
        assert list(map(len, group.arms)) == [3, 2]
        for slot, (turns, record) in enumerate(zip(group.turns, group.records, strict=True)):
            prompt = str(turns[0].request.messages)
            assert ("Use calculator." in prompt, "Use answer." in prompt) == (record["visible"], True)
            assert "secret" not in prompt
            slots[slot] += record["visible"]
    assert min(slots.values()) >= 8


def test_a_cards_own_effect_gives_no_advantage():
    def group(scores):
        records = [
            {"score": s, "visible": i > 2, "input_tokens": 4, "output_tokens": 1}
            for i, s in enumerate(scores)
        ]
        return Group(Trial(TASKS[0]), [], records)

    lifted, mixed = advantages([group([0, 0, 0, 1, 1]), group([1, 0, 0, None, 1])])
    assert lifted == [0] * 5
    assert mixed == pytest.approx([value / 0.15**0.5 for value in (1, -0.5, -0.5, 0, 0)])


def test_a_director_can_write_its_agents_prompts(model, workers, server):
    [design] = run_episodes(
        [Director(Engine(model, cache=False), RULES, True, 6).design(TASKS[0], temperature=1)]
    )
    workers.run([(TASKS[0], design.graph)])
    assert design.graph.agents[0].instruction == design.replies[1].text.strip() != ""
    assert server.requests[0]["messages"][0]["content"].startswith(design.graph.agents[0].instruction)


def test_a_card_is_withdrawn_audited_and_reinstated():
    shelf, rng = Shelf(CARDS[:1], SkillLedger()), random.Random(0)
    for _ in range(12):
        shelf.ledger.record("for-easy", [1, 1, 1], [1, 1])
    shelf.settle()
    assert shelf.status == {"for-easy": "withdrawn"}
    trials = shelf.assign([TASKS[0]] * 1000, rng)
    assert 250 < sum(trial.tested == "for-easy" for trial in trials) < 350
    assert all(bool(trial.cards) == bool(trial.tested) for trial in trials)
    for _ in range(6):
        shelf.ledger.record("for-easy", [0, 0, 0], [1, 1])
    shelf.settle()
    assert shelf.status == {"for-easy": "admitted"}


def test_a_full_shelf_drops_its_worst_card():
    shelf = Shelf([Skill(f"c{n}", "For tasks.", "") for n in range(30)], SkillLedger())
    shelf.ledger.record("c7", [1], [0])
    shelf.add(CARDS[0])
    assert shelf.cards.keys() == {f"c{n}" for n in range(30)} - {"c7"} | {"for-easy"}


def test_demonstrations_are_legal_follow_the_matching_card_and_favour_no_plan():
    rules, edits = Rules(("answer", "search"), ("large", "small"), 2, 12), set()
    plans, followed = {task.prompt: Counter() for task in TASKS}, 0
    for messages, edit in demonstrations(TASKS, rules, 1500):
        edits.add(edit.split()[0])
        if edit == "finish":
            plan = describe(Graph.from_edits(rules, [*(m["content"] for m in messages[2::2]), edit]))
            task, *cards = messages[1]["content"].removeprefix("Task: ").split("\n")
            plans[task][plan] += 1
            for card in (card for card in cards if task in card):
                assert card.endswith(f"Use {plan}.")
                followed += 1
    assert followed > 1000
    assert edits == {"add", "prompt", "model", "layer", "relate", "on", "delete", "output", "finish"}
    assert all(abs(count["answer"] - count["search"]) < 50 for count in plans.values())


def test_a_model_can_write_a_card(server, tmp_path):
    server.respond = lambda _: "Use search.\nAnd more."
    card = written_by(Engine("m", base_url=server.url), RULES)(TASKS[1], ["answer"], random.Random(0))
    assert (card.description, card.body) == ("For hard task.", "Use search.")
    assert card.write(tmp_path).exists()


def test_the_loop_learns_distils_and_resumes_to_the_same_end(model, workers, tmp_path, monkeypatch):
    monkeypatch.setattr(Policy, "steps", partialmethod(Policy.steps, every=0))

    def play(checkpoint, patience):
        reviews = iter(range(patience))
        method = Method(write_card=untried_plan(RULES), review_card=lambda _: next(reviews) >= 0)
        policy = Policy(Engine(model, cache=False), lora_rank=0, learning_rate=3e-3)
        parts = policy, Director(policy.engine, RULES), workers, TASKS, CARDS
        return self_play(*parts, cycles=24, pairs=3, method=method, checkpoint=checkpoint)

    whole = play(None, 99)
    easy = whole.rollouts.filter(task="easy")
    assert easy["score"][:15].mean() < 0.8 < easy["score"][-40:].mean()
    assert "withdrawn" in whole.cards["status"]
    assert any(name.startswith("card-") for name in whole.shelf.cards)
    with pytest.raises(StopIteration):
        play(tmp_path / "checkpoint", 1)
    resumed = play(tmp_path / "checkpoint", 99)
    assert resumed.rollouts.equals(whole.rollouts)
    assert resumed.cards.equals(whole.cards)
