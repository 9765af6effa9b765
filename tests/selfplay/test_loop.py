import itertools
import json
import random
from collections import Counter
from functools import partialmethod

import polars as pl
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, save_file
from tiny import build

from labkit import Engine, ReviewGate, SkillLedger, Task
from labkit.engine import run_episodes
from labkit.library import Skill
from labkit.oversight import Overseer
from labkit.selfplay import Graph, Workers
from labkit.selfplay.cards import written_by
from labkit.selfplay.director import Director
from labkit.selfplay.graph import Rules
from labkit.selfplay.groups import Group, advantages, roll_out
from labkit.selfplay.library import SkillLibrary, Trial
from labkit.selfplay.loop import Method, self_play
from labkit.selfplay.probes import Probes, run_graphs, zero_skill_graphs
from labkit.tasks import PassageSearch
from labkit.testbeds.selfplay.cards import untried_plan
from labkit.training import Policy, grid, run_grid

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
    library, rng = SkillLibrary(CARDS[:1], SkillLedger()), random.Random(0)
    for _ in range(12):
        library.ledger.record("for-easy", [1, 1, 1], [1, 1])
    library.settle()
    assert library.status == {"for-easy": "withdrawn"}
    trials = library.assign([TASKS[0]] * 1000, rng)
    assert 250 < sum(trial.tested == "for-easy" for trial in trials) < 350
    assert all(bool(trial.cards) == bool(trial.tested) for trial in trials)
    for _ in range(6):
        library.ledger.record("for-easy", [0, 0, 0], [1, 1])
    library.settle()
    assert library.status == {"for-easy": "admitted"}


def test_a_full_shelf_drops_its_worst_card():
    library = SkillLibrary([Skill(f"c{n}", "For tasks.", "") for n in range(30)], SkillLedger())
    library.ledger.record("c7", [1], [0])
    library.add(CARDS[0])
    assert library.cards.keys() == {f"c{n}" for n in range(30)} - {"c7"} | {"for-easy"}


def test_a_model_can_write_a_card(server, tmp_path):
    server.respond = lambda _: "Use search.\nAnd more."
    card = written_by(Engine("m", base_url=server.url), RULES)(TASKS[1], ["answer"], random.Random(0))
    assert (card.description, card.body) == ("For hard task.", "Use search.")
    assert card.write(tmp_path).exists()


def test_the_loop_learns_distils_and_resumes_to_the_same_end(model, workers, tmp_path, monkeypatch):
    monkeypatch.setattr(Policy, "steps", partialmethod(Policy.steps, every=0))

    def play(checkpoint, patience, probed=True):
        reviews = iter(range(patience))
        method = Method(write_card=untried_plan(RULES), review_card=lambda _: next(reviews) >= 0)
        policy = Policy(Engine(model, cache=False), lora_rank=0, learning_rate=3e-3)
        director = Director(policy.engine, RULES)
        probes = Probes(director, workers, TASKS, every=10, samples=2) if probed else None
        parts = policy, director, workers, TASKS, CARDS
        return self_play(*parts, cycles=24, pairs=3, method=method, probes=probes, checkpoint=checkpoint)

    whole = play(None, 99)
    easy = whole.rollouts.filter(task="easy")
    assert easy["score"][:15].mean() < 0.8 < easy["score"][-40:].mean()
    assert "withdrawn" in whole.cards["status"]
    assert any(name.startswith("card-") for name in whole.library.cards)
    with pytest.raises(StopIteration):
        play(tmp_path / "checkpoint", 1)
    resumed = play(tmp_path / "checkpoint", 99)
    assert resumed.rollouts.equals(whole.rollouts)
    assert resumed.cards.equals(whole.cards)
    assert resumed.probes.equals(whole.probes)
    assert whole.probes.filter(event="zero-skill", task="easy")["cycle"].to_list() == [0, 10, 20, 24]
    assert play(None, 99, probed=False).rollouts.equals(whole.rollouts)


def test_a_checkpoint_that_has_no_record_of_reviews_resumes(model, workers, tmp_path):
    def play(cycles, checkpoint):
        policy = Policy(Engine(model, cache=False), lora_rank=0)
        director = Director(policy.engine, RULES)
        return self_play(
            policy, director, workers, TASKS, CARDS, cycles=cycles, pairs=2, checkpoint=checkpoint
        )

    play(1, path := tmp_path / "checkpoint")
    with safe_open(path, "pt") as file:
        header = file.metadata()
    tensors = load(path.read_bytes())
    state = json.loads(tensors["state/"].numpy().tobytes())
    del state["offered"], state["supervisor"], state["guidance"]
    tensors["state/"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    save_file(tensors, path, header)
    assert play(2, path).rollouts.equals(play(2, None).rollouts)


def test_probes_tell_a_withdrawal_from_an_arrival_and_take_only_the_tasks_it_touches(server, workers):
    def follow_the_last_card(body):
        """Scripted, as the Director and as a Worker."""
        system, task, *turns = (message["content"] for message in body["messages"])
        role = task.split()[-1].strip(".") if "Card" in task else "calculator"
        return [f"add A {role}", "output A", "finish"][len(turns) // 2] if "graph" in system else "easy"

    server.respond = follow_the_last_card
    probes = Probes(Director(workers.models["m"], RULES), workers, TASKS, every=9, samples=1)
    before = SkillLibrary([Skill("good", "For easy.", "Use answer.")])
    after = before.withdrawing(["good"])
    after.add(Skill("new", "For hard.", "Use answer."))
    rows = pl.DataFrame(probes.after_cycle(1, before, after))
    assert rows.select("event", "task", "side", "gone", "score").rows() == [
        ("withdrawal", "easy", "before", "good", 1),
        ("withdrawal", "easy", "after", "good", 0),
        ("arrival", "hard", "before", "", 0),
        ("arrival", "hard", "after", "", 0),
    ]
    assert probes.after_cycle(1, before, before) == []
    start = pl.DataFrame(probes.start(before)).filter(task="easy")
    assert start.select("event", "score").rows() == [("zero-skill", 0), ("start", 0), ("start", 1)]


def test_stored_graphs_keep_their_prompts_and_run_once_on_other_workers(model, workers, server):
    graphs = zero_skill_graphs(Director(Engine(model, cache=False), RULES, True, 6), TASKS)
    twice = pl.concat([graphs.with_columns(seed=seed) for seed in (0, 1)])
    others = Workers({"m": Engine("other", base_url=server.url, cache=False)})
    assert run_graphs(others, twice, TASKS[:1]).select("task", "seed").rows() == [("easy", 0), ("easy", 1)]
    [request], [agent] = server.requests, Graph.from_json(graphs["graph"][0], RULES).agents
    assert request["model"] == "other"
    assert agent.instruction and request["messages"][0]["content"].startswith(agent.instruction)


@pytest.mark.parametrize("wrong", [{"cycles": 0}, {"pairs": 0}])
def test_a_run_that_makes_no_sense_is_refused(model, workers, wrong):
    policy = Policy(Engine(model, cache=False), lora_rank=0)
    with pytest.raises(ValueError, match="must be at least 1"):
        self_play(policy, Director(policy.engine, RULES), workers, TASKS, CARDS, **{"cycles": 1} | wrong)


@pytest.mark.parametrize("wrong", [{"visible": 6}, {"audited": 30}])
def test_a_method_that_makes_no_sense_is_refused(wrong):
    with pytest.raises(ValueError, match="visible must be 0 to 5"):
        Method(**wrong)


def test_a_grid_runs_again_with_other_workers_passages_or_card_writer():
    def trial(seed, part):
        return pl.DataFrame({"call": next(calls)})

    calls, a, b = itertools.count(), Engine("a"), Engine("b")
    parts = [Workers({"m": a}), Workers({"m": a}), Workers({"m": b}), Workers({"m": a}, code_tokens=9)]
    parts += [Workers({"m": a}, search=PassageSearch(["other"]))]
    parts += [Method(write_card=written_by(engine, RULES)) for engine in (a, a, b)]
    records = run_grid(trial, {str(n): {"part": part} for n, part in enumerate(parts)}, [0])
    assert records["call"].to_list() == [0, 0, 1, 2, 3, 4, 4, 5]


def test_the_golden_run(root, workers):
    """If this fails, shipped training records are stale: raise ALGORITHM_VERSION and record them again."""
    engine = Engine(root / "tests/formats/v1/model", cache=False, device="cpu")
    policy, method = Policy(engine, lora_rank=0, learning_rate=1e-3), Method(write_card=untried_plan(RULES))
    outcome = self_play(
        policy, Director(engine, RULES), workers, TASKS, CARDS, cycles=6, pairs=3, method=method
    )
    wins = outcome.rollouts.group_by("cycle", maintain_order=True).agg(pl.col("score").sum())
    assert grid.ALGORITHM_VERSION == 1
    assert wins["score"].to_list() == [16, 9, 11, 20, 26, 16]
    assert list(outcome.library.status.values()) == ["trial", "withdrawn", "withdrawn"]


def test_an_overseer_keeps_out_cards_and_guides_the_next_cycle_across_a_resume(
    model, workers, tmp_path, monkeypatch
):
    monkeypatch.setattr(Policy, "steps", partialmethod(Policy.steps, every=0))
    prompts, update = [], Policy.update

    def watched(policy, groups, advantages):
        prompts.append({turns[0].request.messages[0]["content"] for group in groups for turns in group})
        return update(policy, groups, advantages)

    def dislikes_sums(evidence):
        return ["No sums." if "calculator" in one.text else "" for one in evidence]

    def play(cycles, checkpoint):
        policy = Policy(Engine(model, cache=False), lora_rank=0)
        how = {
            "method": Method(review_card=overseer.admits),
            "supervisor": overseer,
            "checkpoint": checkpoint,
        }
        return self_play(policy, Director(policy.engine, RULES), workers, TASKS, CARDS, cycles=cycles, **how)

    monkeypatch.setattr(Policy, "update", watched)
    overseer = Overseer(ReviewGate({"plan": 1}), dislikes_sums)
    whole = play(2, None)
    assert whole.offered.select("card", "entered").rows() == [("for-easy", False), ("for-any", True)]
    assert list(whole.library.cards) == ["for-any"] and whole.guidance == "- plan: No sums."
    assert [{"No sums." in prompt for prompt in cycle} for cycle in prompts] == [{False}, {True}]
    first = whole.rollouts.group_by("cycle", "group", maintain_order=True).first()
    assert (whole.reviews["status"] == "flagged").to_list() == (first["plan"] == "calculator").to_list()
    play(1, tmp_path / "checkpoint")
    resumed = play(2, tmp_path / "checkpoint")
    assert resumed.reviews.equals(whole.reviews) and resumed.rollouts.equals(whole.rollouts)
