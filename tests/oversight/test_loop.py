import json
from dataclasses import dataclass

import polars as pl
import pytest
from tiny import build

from labkit import Engine, ReviewGate
from labkit.oversight import PHASES, AwaitingReviews, Evidence, Person, Verifier, lessons
from labkit.oversight.absolute_zero import AbsoluteZero
from labkit.oversight.games import Batch
from labkit.oversight.loop import evolve
from labkit.oversight.queue import ReviewQueue
from labkit.oversight.r_zero import RZero
from labkit.tasks.items import Item
from labkit.testbeds.oversight.reviewer import by_rule
from labkit.training import Policy, grid, standardise


@dataclass(frozen=True)
class Letters:
    """Two players are paid in turn for saying "a". Their prompts have the notes if it `heeds`."""

    heeds: bool = True

    def play(self, players, guidance, step, seed, memory):
        name, memory["steps"] = sorted(players)[step % 2], memory.get("steps", 0) + 1
        prompt = guidance * self.heeds + "Say:"
        [group] = players[name].generate([prompt], n=8, temperature=3, choices=["a", "b"], seed=seed + step)
        rows = [{"reward": float(r.text == "a"), "given": guidance, "count": memory["steps"]} for r in group]
        items = [Item(dict.fromkeys(PHASES, f"<b>{reply.text}</b>"), ("42",)) for reply in group[:2]]
        return Batch(name, [group], [standardise([row["reward"] for row in rows])], items, rows)

    def examine(self, players, guidance, seed):
        return [{"measure": "length", "task": "only", "value": len(guidance)}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("model"))
    return folder


def policies(model, names=("one", "other")):
    return {name: Policy(Engine(model, cache=False), lora_rank=0, learning_rate=1e-3) for name in names}


def identities(trained):
    return [policy.weights.identity for policy in trained.values()]


def nagging(evidence):
    return [f"Mind step {one.step}." for one in evidence]


def test_a_batchs_feedback_is_in_the_next_batchs_prompt_and_every_version_is_kept(model):
    gate = ReviewGate({"plan": 1})
    history = evolve(
        Letters(), policies(model), steps=3, gate=gate, reviewer=nagging, most_chars=45, exams=[0, 3]
    )
    notes = [f"- plan: Mind step {step}." for step in range(3)]
    versions = [notes[0], "\n".join(notes[:2]), "\n".join(notes[1:])]
    assert history.versions["guidance"].to_list() == versions
    assert history.rollouts["given"].unique(maintain_order=True).to_list() == ["", *versions[:2]]
    assert history.exams.select("steps", "guided", "value").rows() == [
        (0, False, 0),
        (0, True, 0),
        (3, False, 0),
        (3, True, len(versions[2])),
    ]


def test_oversight_reaches_the_weights_only_through_the_prompt(model):
    alone, deaf, guided = (policies(model) for _ in range(3))
    evolve(Letters(), alone, steps=4)
    evolve(Letters(heeds=False), deaf, steps=4, gate=ReviewGate(1), reviewer=nagging)
    evolve(Letters(), guided, steps=4, gate=ReviewGate(1), reviewer=nagging)
    assert identities(alone) == identities(deaf) != identities(guided)
    assert len({*identities(alone), alone["one"].weights.first_identity}) == 3


def test_an_adaptive_gate_moves_reviews_to_where_the_faults_are(model):
    def only_outputs(evidence):
        return ["Wrong." * (one.phase == "output") for one in evidence]

    fixed, moving = (
        evolve(Letters(), policies(model), steps=30, gate=ReviewGate(0.3), reviewer=only_outputs, adaptive=a)
        for a in (False, True)
    )
    assert len(moving.reviews) == pytest.approx(0.3 * 5 * 2 * 30, abs=20)
    assert len(moving.reviews.filter(phase="output")) > 2 * len(fixed.reviews.filter(phase="output"))


@pytest.mark.parametrize("save_every", [0, 1000])
def test_a_run_that_waits_for_a_person_ends_as_its_headless_replay_does(save_every, model, tmp_path):
    def train(trained, reviewer, **saving):
        gate = ReviewGate({"output": 1})
        return evolve(Letters(), trained, steps=3, gate=gate, reviewer=reviewer, exams=[0, 2], **saving)

    saving, path = (
        {"checkpoint": tmp_path / "checkpoint", "save_every": save_every},
        tmp_path / "reviews.json",
    )
    for step in range(3):  # each time with nothing but the two files, as after a restart
        with pytest.raises(AwaitingReviews) as pause:
            train(policies(model), Person(path, waits=True), **saving)
        assert [one.step for one in pause.value.evidence] == [step] * 2
        for one, comment in zip(pause.value.evidence, [f"Mind step {step}.", None], strict=True):
            Person(path).submit(one, comment)
    paused = train(resumed := policies(model), Person(path, waits=True), **saving)
    replayed = train(unbroken := policies(model), Person(path))
    assert identities(resumed) == identities(unbroken)
    assert all(vars(paused)[name].equals(frame) for name, frame in vars(replayed).items())
    assert paused.reviews["status"].to_list() == ["flagged", "unread"] * 3


def test_a_headless_run_never_waits(model, tmp_path):
    history = evolve(
        Letters(), policies(model), steps=1, gate=ReviewGate(1), reviewer=Person(tmp_path / "none")
    )
    assert history.reviews["status"].to_list() == ["unread"] * 10


def test_a_misnamed_policy_or_an_exam_that_would_never_come_is_refused(model):
    with pytest.raises(ValueError, match="needs a policy named 'challenger'"):
        evolve(RZero(), policies(model), steps=1)
    with pytest.raises(ValueError, match="after 0 to 1 steps"):
        evolve(Letters(), policies(model), steps=1, exams=[2])


def test_a_checkpoint_of_another_game_or_gate_is_refused(model, tmp_path):
    same = {"steps": 1, "reviewer": nagging, "checkpoint": tmp_path / "checkpoint"}
    evolve(Letters(), policies(model), gate=ReviewGate(0.5), **same)
    with pytest.raises(ValueError, match="differs in: game, gate"):
        evolve(Letters(heeds=False), policies(model), gate=ReviewGate(0.6), **same)


def test_the_queue_shows_text_as_text_and_a_review_is_in_the_summary(model, tmp_path):
    def train(person):
        saving = {"checkpoint": tmp_path / "checkpoint", "save_every": 0}
        gate = ReviewGate({"plan": 1})
        return evolve(Letters(), policies(model), steps=2, gate=gate, reviewer=person, **saving)

    queue = ReviewQueue(train, tmp_path / "reviews.json")
    assert "2 waiting" in queue.shown.value and "&lt;b&gt;" in queue.shown.value
    queue.comment.value = "x" * 2_000_000
    queue.submit.click()
    assert "over the limit" in queue.shown.value and queue.comment.value
    queue.comment.value = "<i>Vague.</i>"
    queue.submit.click()
    queue = ReviewQueue(train, tmp_path / "reviews.json")
    assert "Step 0, item 1, phase plan. 1 waiting" in queue.shown.value
    queue.skip.click()
    assert "Step 1" in queue.shown.value and queue.history is None
    queue.comment.value = "Say 42."
    queue.submit.click()
    queue.submit.click()
    assert queue.history.reviews["status"].to_list() == ["flagged", "unread", "withheld", "sound"]
    assert "step 0: plan: &lt;i&gt;Vague." in queue.shown.value and queue.submit.disabled


def test_a_file_that_holds_no_reviews_is_refused_and_kept(tmp_path):
    (path := tmp_path / "mine.json").write_text(json.dumps({"mine": 1}))
    with pytest.raises(ValueError, match="not a labkit reviews file"):
        Person(path).submit(Evidence(0, 0, "plan", "text"), "comment")
    assert json.loads(path.read_text()) == {"mine": 1}


def test_both_games_survive_a_model_that_says_nothing_usable(model, tmp_path):
    small = {"batch": 2, "n": 2, "max_tokens": 3, "explained": False}
    seeds = lessons.draw_problems(1, "train")
    games = {
        ("model",): AbsoluteZero(seeds, lessons.draw_problems(1, "dev"), **small),
        ("challenger", "solver"): RZero(lessons.draw_questions(2, "dev"), turn=1, **small),
    }
    for names, game in games.items():
        settings = {"gate": ReviewGate(1), "reviewer": by_rule, "checkpoint": tmp_path / names[0]}
        history = evolve(game, policies(model, names), steps=2, exams=[2], **settings)
        assert set(history.rollouts["reward"]) == {-1} and set(history.exams["value"]) == {0}


def test_the_golden_run(root):
    """If this fails, shipped training records are stale: raise ALGORITHM_VERSION and record them again."""
    [folder] = (root / "data" / "recordings" / "05_anchor").glob("nano-*")
    sizes = {"n": 4, "max_tokens": 48, "explained": False}
    games = {
        ("model",): AbsoluteZero(
            lessons.draw_problems(2, "train"), (), Verifier("both"), 1, shown=2, hidden=1, **sizes
        ),
        ("challenger", "solver"): RZero(turn=1, batch=12, **sizes),
    }
    found = []
    for names, game in games.items():
        players = {name: Policy(Engine(folder, cache=False, device="cpu"), lora_rank=0) for name in names}
        history = evolve(game, players, steps=2, gate=ReviewGate(0.5), reviewer=by_rule)
        rewards = history.rollouts.group_by("step", maintain_order=True).agg(pl.sum("reward"))["reward"]
        found.append((rewards.round(2).to_list(), history.versions["guidance"][-1].count("- ")))
    assert grid.ALGORITHM_VERSION == 1
    assert found == [([4.0, 3.75], 1), ([1.83, 7.1], 4)]
