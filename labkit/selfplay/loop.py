"""R2Orch's cycle: propose tasks, train the Director on them, and withdraw the cards that it has outgrown."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from labkit.engine.requests import digest
from labkit.library import Skill
from labkit.paths import StrPath
from labkit.selfplay.cards import Writer
from labkit.selfplay.curriculum import Proposer
from labkit.selfplay.director import Director
from labkit.selfplay.groups import SIZE, Group, advantages, roll_out, task_rewards
from labkit.selfplay.probes import Probes
from labkit.selfplay.shelf import Shelf
from labkit.selfplay.withdrawal import SkillLedger
from labkit.selfplay.workers import Workers
from labkit.tasks import Task
from labkit.tasks.items import Supervisor
from labkit.training import Policy

State = dict[str, Any]


@dataclass(frozen=True)
class Method:
    """The paper's method, with each step that an ablation changes or a user replaces."""

    visible: int = 2  # rollouts of five that see the card under test
    audited: float = 0.3  # the share of tasks that test a withdrawn card
    curriculum: bool = True  # otherwise tasks are drawn uniformly
    rule: str = "paper"
    decide: Callable[[SkillLedger, str], str] = SkillLedger.decide
    write_card: Writer | None = None  # with none, no card is distilled
    review_card: Callable[[Skill], bool] = lambda _card: True


@dataclass(frozen=True)
class Outcome:
    """In each frame, `cycle` counts from 1, and 0 is before training."""

    rollouts: pl.DataFrame
    cards: pl.DataFrame  # each card's status and gain after each cycle
    probes: pl.DataFrame
    shelf: Shelf
    offered: pl.DataFrame  # each first or new card, and whether its review let it enter
    reviews: pl.DataFrame
    guidance: str  # the supervisor's last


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
    probes: Probes | None = None,
    supervisor: Supervisor | None = None,
    seed: int = 0,
    checkpoint: StrPath | None = None,
) -> Outcome:
    """Train the Director, whose engine is the policy's, on `2 × pairs` tasks a cycle."""
    method, proposer = method or Method(), Proposer(tasks)
    state, same = _begin(cards, proposer, method, probes, cycles, pairs, seed, bool(supervisor))
    for cycle in policy.steps(cycles, checkpoint=checkpoint, state=state, settings=same):
        shelf, proposer.weights_f = Shelf.from_dict(state["shelf"]), np.array(state["proposer"])
        rng = random.Random(f"{seed} {cycle}")

        proposals = proposer.propose(pairs, np.random.default_rng([seed, cycle]))
        chosen = [tasks[index] for _, *pair in proposals for index in pair]
        trials = shelf.assign(chosen, rng, audited=method.audited)
        guided = replace(director, guidance=state["guidance"] or director.guidance)
        groups = roll_out(guided, workers, trials, rng, visible=method.visible)
        policy.update([group.turns for group in groups], advantages(groups))
        if method.curriculum:
            proposer.update(proposals, task_rewards(groups, state["priors"]))
        if supervisor:
            state["guidance"] = supervisor([group.item for group in groups], cycle, state["supervisor"])

        for group in groups:
            if group.trial.tested and all(group.arms):
                shelf.ledger.record(group.trial.tested, *group.arms)
        shelf.settle(method.decide)
        if method.write_card and (hopeless := [group for group in groups if group.hopeless]):
            failed = rng.choice(hopeless)
            card = method.write_card(failed.trial.task, [record["plan"] for record in failed.records], rng)
            if card and _enters(card, cycle + 1, method, state["offered"]):
                shelf.add(card)

        _keep(state, cycle, groups, shelf, proposer, probes)
    return _outcome(state, cycles, probes)


def _begin(
    cards: Sequence[Skill],
    proposer: Proposer,
    method: Method,
    probes: Probes | None,
    cycles: int,
    pairs: int,
    seed: int,
    supervised: bool,
) -> tuple[State, dict[str, Any]]:
    """What a checkpoint keeps, and what must be the same for a run to resume from it."""
    if min(cycles, pairs) < 1 or not (0 <= method.visible <= SIZE and 0 <= method.audited <= 1):
        raise ValueError(f"cycles and pairs must be at least 1, visible 0 to {SIZE}, and audited 0 to 1.")
    offered: list[dict[str, Any]] = []
    entered = [card for card in cards if _enters(card, 0, method, offered)]
    shelf = Shelf(entered, SkillLedger(seed=seed, rule=method.rule))
    state: State = {"shelf": shelf.to_dict(), "proposer": proposer.weights_f.tolist(), "priors": {}}
    same = {"start": digest(state, [task.prompt for task in proposer.tasks]), "pairs": pairs}
    same |= {"visible": method.visible, "audited": method.audited, "curriculum": method.curriculum}
    same |= {"supervised": True} if supervised else {}
    state |= {"offered": offered, "supervisor": {}, "guidance": ""}
    return state | {"rollouts": [], "cards": [], "probes": probes.start(shelf) if probes else []}, same


def _enters(card: Skill, cycle: int, method: Method, offered: list[dict[str, Any]]) -> bool:
    entered = method.review_card(card)
    offered.append({"cycle": cycle, "card": card.name, "advice": card.advice, "entered": entered})
    return entered


def _keep(
    state: State, cycle: int, groups: Sequence[Group], shelf: Shelf, proposer: Proposer, probes: Probes | None
) -> None:
    if probes:
        state["probes"] += probes.after_cycle(cycle + 1, Shelf.from_dict(state["shelf"]), shelf)
    state |= {"shelf": shelf.to_dict(), "proposer": proposer.weights_f.tolist()}
    state["rollouts"] += _rollout_rows(cycle + 1, groups)
    state["cards"] += _card_rows(cycle + 1, shelf)


def _outcome(state: State, cycles: int, probes: Probes | None) -> Outcome:
    shelf = Shelf.from_dict(state["shelf"])
    tables = (
        state["rollouts"],
        state["cards"],
        state["probes"] + (probes.end(cycles, shelf) if probes else []),
    )
    rollouts, cards, probed = (pl.DataFrame(rows, infer_schema_length=None) for rows in tables)
    offered, reviews = pl.DataFrame(state["offered"]), pl.DataFrame(state["supervisor"].get("reviews"))
    return Outcome(rollouts, cards, probed, shelf, offered, reviews, state["guidance"])


def _rollout_rows(cycle: int, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        for record in group.records:
            yield {"cycle": cycle, "group": number, "tested": group.trial.tested} | record


def _card_rows(cycle: int, shelf: Shelf) -> Iterator[dict[str, Any]]:
    for name, card in shelf.cards.items():
        row = {"cycle": cycle, "card": name, "advice": card.body, "status": shelf.status[name]}
        yield row | shelf.ledger.summary(name)
