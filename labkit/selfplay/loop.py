"""R2Orch's cycle: propose tasks, train the Director on them, and withdraw the cards that it has outgrown."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from labkit.engine.requests import digest
from labkit.library import Skill
from labkit.paths import StrPath
from labkit.selfplay.cards import Writer
from labkit.selfplay.curriculum import Proposer
from labkit.selfplay.director import Director
from labkit.selfplay.groups import Group, advantages, roll_out, task_rewards
from labkit.selfplay.shelf import Shelf
from labkit.selfplay.withdrawal import SkillLedger
from labkit.selfplay.workers import Workers
from labkit.tasks import Task
from labkit.training import Policy


@dataclass(frozen=True)
class Method:
    """The paper's method, with each step that an ablation changes or a user replaces."""

    visible: int = 2  # rollouts of five that see the card under test
    curriculum: bool = True  # otherwise tasks are drawn uniformly
    rule: str = "paper"
    decide: Callable[[SkillLedger, str], str] = SkillLedger.decide
    write_card: Writer | None = None  # with none, no card is distilled
    review_card: Callable[[Skill], bool] = lambda _card: True


@dataclass(frozen=True)
class Outcome:
    rollouts: pl.DataFrame
    cards: pl.DataFrame  # each card's status and gain after each cycle
    shelf: Shelf


def self_play(
    policy: Policy,
    director: Director,
    workers: Workers,
    tasks: Sequence[Task],
    cards: Sequence[Skill],
    *,
    cycles: int,
    pairs: int = 12,
    method: Method | None = None,
    seed: int = 0,
    checkpoint: StrPath | None = None,
) -> Outcome:
    """Train the Director, whose engine is the policy's, on `2 × pairs` tasks a cycle."""
    method, proposer = method or Method(), Proposer(tasks)
    state = _first_state(Shelf(cards, SkillLedger(seed=seed, rule=method.rule)), proposer)
    same = {
        "start": digest(state, [task.prompt for task in tasks]),
        "pairs": pairs,
        "visible": method.visible,
    }
    for cycle in policy.steps(cycles, checkpoint=checkpoint, state=state, settings=same):
        shelf, proposer.weights_f = Shelf.from_dict(state["shelf"]), np.array(state["proposer"])
        rng = random.Random(f"{seed} {cycle}")

        proposals = proposer.propose(pairs, np.random.default_rng([seed, cycle]))
        trials = shelf.assign([tasks[index] for _, *pair in proposals for index in pair], rng)
        groups = roll_out(director, workers, trials, rng, visible=method.visible)
        policy.update([group.turns for group in groups], advantages(groups))
        if method.curriculum:
            proposer.update(proposals, task_rewards(groups, state["priors"]))

        for group in groups:
            if group.trial.tested and all(group.arms):
                shelf.ledger.record(group.trial.tested, *group.arms)
        shelf.settle(method.decide)
        if method.write_card and (hopeless := [group for group in groups if group.hopeless]):
            failed = rng.choice(hopeless)
            card = method.write_card(failed.trial.task, [record["plan"] for record in failed.records], rng)
            if card and method.review_card(card):
                shelf.add(card)

        state |= {"shelf": shelf.to_dict(), "proposer": proposer.weights_f.tolist()}
        state["rollouts"] += _rollout_rows(cycle, groups)
        state["cards"] += _card_rows(cycle, shelf)
    frames = (pl.DataFrame(state[name], infer_schema_length=None) for name in ("rollouts", "cards"))
    return Outcome(next(frames), next(frames), Shelf.from_dict(state["shelf"]))


def _first_state(shelf: Shelf, proposer: Proposer) -> dict[str, Any]:
    learnt = {"shelf": shelf.to_dict(), "proposer": proposer.weights_f.tolist(), "priors": {}}
    return learnt | {"rollouts": [], "cards": []}


def _rollout_rows(cycle: int, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        for record in group.records:
            yield {"cycle": cycle, "group": number, "tested": group.trial.tested} | record


def _card_rows(cycle: int, shelf: Shelf) -> Iterator[dict[str, Any]]:
    for name, card in shelf.cards.items():
        gains, draws = shelf.ledger.gains(name), shelf.ledger.posterior(name)
        low, high = np.quantile(draws, [0.025, 0.975]).tolist() if len(gains) else (None, None)
        row = {
            "cycle": cycle,
            "card": name,
            "advice": card.body,
            "status": shelf.status[name],
            "groups": len(gains),
        }
        yield row | {"gain": float(gains.mean()) if len(gains) else None, "low": low, "high": high}
