"""R2Orch's cycle: propose tasks, train the Director on them, and withdraw the cards that it has outgrown."""

import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from labkit.library import Skill
from labkit.paths import StrPath
from labkit.selfplay.cards import Writer
from labkit.selfplay.director import Director
from labkit.selfplay.groups import SIZE, advantages, roll_out, task_rewards
from labkit.selfplay.probes import Probes
from labkit.selfplay.state import Outcome, State
from labkit.selfplay.withdrawal import SkillLedger
from labkit.selfplay.workers import Workers
from labkit.tasks import Task
from labkit.tasks.items import Supervisor
from labkit.training import Policy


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

    def __post_init__(self) -> None:
        if not (0 <= self.visible <= SIZE and 0 <= self.audited <= 1):
            raise ValueError(f"visible must be 0 to {SIZE}, and audited 0 to 1.")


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
    if min(cycles, pairs) < 1:
        raise ValueError("cycles and pairs must be at least 1.")
    method = method or Method()
    state = State(tasks, cards, SkillLedger(seed=seed, rule=method.rule), method.review_card, probes)
    settings = _settings(state, method, pairs, supervisor)
    for cycle in policy.steps(cycles, checkpoint=checkpoint, state=state, settings=settings):
        library, proposer, rng = state.library, state.proposer, random.Random(f"{seed} {cycle}")

        proposals = proposer.propose(pairs, np.random.default_rng([seed, cycle]))
        chosen = [tasks[index] for _, *pair in proposals for index in pair]
        trials = library.assign(chosen, rng, audited=method.audited)
        guided = replace(director, guidance=state.guidance or director.guidance)
        groups = roll_out(guided, workers, trials, rng, visible=method.visible)
        policy.update([group.turns for group in groups], advantages(groups))
        if method.curriculum:
            proposer.update(proposals, task_rewards(groups, state.priors))
        if supervisor:
            state.guidance = supervisor([group.item for group in groups], cycle, state.supervisor)

        before = deepcopy(library)
        for group in groups:
            if group.trial.tested and all(group.arms):
                library.ledger.record(group.trial.tested, *group.arms)
        library.settle(method.decide)
        if method.write_card and (hopeless := [group for group in groups if group.hopeless]):
            failed = rng.choice(hopeless)
            card = method.write_card(failed.trial.task, [record["plan"] for record in failed.records], rng)
            if card and state.offer(card, cycle + 1):
                library.add(card)

        state.log(cycle + 1, groups, before)
    return state.outcome(cycles)


def _settings(state: State, method: Method, pairs: int, supervisor: Supervisor | None) -> dict[str, Any]:
    """What must be the same for a run to resume."""
    settings = {"start": state.start, "pairs": pairs, "curriculum": method.curriculum}
    settings |= {"visible": method.visible, "audited": method.audited}
    return settings | ({"supervised": True} if supervisor else {})
