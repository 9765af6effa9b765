"""A loop that the released version had begun goes on from its checkpoint."""

import shutil
from pathlib import Path

from labkit import Engine, ReviewGate, Task
from labkit.library import Skill
from labkit.oversight.loop import evolve
from labkit.oversight.r_zero import RZero
from labkit.selfplay import Rules, Workers
from labkit.selfplay.director import Director
from labkit.selfplay.loop import self_play
from labkit.training import Policy

V1 = Path(__file__).parent / "v1"


def policy():
    return Policy(Engine(V1 / "model", cache=False, device="cpu"), lora_rank=1)


def play(checkpoint, cycles):
    trained, workers = policy(), Workers({"m": Engine(V1 / "model", device="cpu")}, answer_tokens=1)
    director = Director(trained.engine, Rules(("answer",), ("m",), 1, 3))
    tasks, cards = [Task(word, word, word) for word in ("cat", "dog")], [Skill("c", "For cat.", "Go.")]
    return self_play(trained, director, workers, tasks, cards, cycles=cycles, pairs=1, checkpoint=checkpoint)


def oversee(checkpoint, steps, comment):
    game = RZero(explained=False, batch=2, n=2, max_tokens=2)
    watch = {"gate": ReviewGate(1), "reviewer": lambda evidence: [comment] * len(evidence), "most_chars": 40}
    return evolve(
        game, {"challenger": policy(), "solver": policy()}, steps=steps, checkpoint=checkpoint, **watch
    )


def test_self_play(tmp_path):
    resumed = play(shutil.copy(V1 / "self_play.checkpoint", tmp_path), 2)
    whole = play(None, 2)
    assert resumed.cards.equals(whole.cards) and resumed.cards["cycle"].to_list() == [1, 2]
    assert resumed.rollouts["task"].equals(whole.rollouts["task"])


def test_evolve(tmp_path):
    history = oversee(shutil.copy(V1 / "evolve.checkpoint", tmp_path), 2, "")
    assert ["Old." in guidance for guidance in history.versions["guidance"]] == [True, True]
