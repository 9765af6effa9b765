"""The inner loop: a group of rollouts for each task, split at random into a hidden and a visible arm."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from labkit.engine import Reply, run_episodes
from labkit.selfplay.curriculum import proposer_reward
from labkit.selfplay.director import Director
from labkit.selfplay.library import Trial
from labkit.selfplay.workers import Workers
from labkit.tasks.items import Item
from labkit.training import leave_one_out

SIZE = 5
_COST_WEIGHT, _INPUT_WEIGHT = 0.005, 0.25


@dataclass(frozen=True)
class Group:
    """For each rollout: the Director's turns, and the record of running its graph, with `visible` added."""

    trial: Trial
    turns: list[list[Reply]]
    records: list[dict[str, Any]]

    def outcomes(self, *, visible: bool) -> list[bool]:
        """One arm's. A rollout that met an outage has none."""
        return [r["score"] == 1 for r in self.records if r["visible"] == visible and r["score"] is not None]

    @property
    def arms(self) -> tuple[list[bool], list[bool]]:
        return self.outcomes(visible=False), self.outcomes(visible=True)

    @property
    def hopeless(self) -> bool:
        return all(record["score"] is not None and record["score"] < 1 for record in self.records)

    @property
    def item(self) -> Item:
        """The first rollout, as a supervisor sees it. A Director has no thought phase."""
        task, first = self.trial.task, self.records[0]
        plan, output = f"Plan: {first['plan']}", f"Output: {first['reply']}"
        parts = {"task": [], "plan": [plan], "output": [output]}
        parts["execution"] = [plan, output, f"Result: {first['status']}"]
        return Item({phase: "\n".join([task.prompt, *lines]) for phase, lines in parts.items()}, task.answers)

    @property
    def costs(self) -> np.ndarray:
        return np.array([_INPUT_WEIGHT * r["input_tokens"] + r["output_tokens"] for r in self.records])


def roll_out(
    director: Director, workers: Workers, trials: Sequence[Trial], rng: random.Random, *, visible: int = 2
) -> list[Group]:
    """`visible` of each five rollouts see the card under test. With no card to test, none does."""
    seeing = [rng.sample(range(SIZE), visible if trial.tested else 0) for trial in trials]
    slots = [
        (trial, slot in seen) for trial, seen in zip(trials, seeing, strict=True) for slot in range(SIZE)
    ]
    designs = run_episodes(
        director.design(
            trial.task,
            [card for card in trial.cards if sees or card.name != trial.tested],
            temperature=1.0,
            seed=rng.getrandbits(31),
        )
        for trial, sees in slots
    )
    ran = workers.run([(trial.task, design.graph) for (trial, _), design in zip(slots, designs, strict=True)])
    records = ran.with_columns(visible=pl.Series([sees for _, sees in slots])).to_dicts()
    return [
        Group(
            trial, [design.replies for design in designs[start : start + SIZE]], records[start : start + SIZE]
        )
        for trial, start in zip(trials, range(0, len(slots), SIZE), strict=True)
    ]


def advantages(groups: Sequence[Group]) -> list[list[float]]:
    """Leave one out within each arm, so that no rollout gets the card's credit; then unit RMS over the batch.

    The reward is success less a small cost, in units of the batch's mean cost for that family.
    """
    table_gr = np.zeros((len(groups), SIZE))
    usual = {
        family: np.mean([group.costs for group in groups if group.trial.task.family == family]) or 1
        for family in {group.trial.task.family for group in groups}
    }
    for row, group in zip(table_gr, groups, strict=True):
        success_r = np.array(
            [math.nan if r["score"] is None else r["score"] == 1 for r in group.records], float
        )
        reward_r = success_r - _COST_WEIGHT * group.costs / usual[group.trial.task.family]
        sees_r = np.array([record["visible"] for record in group.records])
        for arm in (sees_r, ~sees_r):
            row[arm] = leave_one_out(reward_r[arm].tolist())
    return (table_gr / (np.sqrt(np.mean(table_gr**2)) or 1)).tolist()


def task_rewards(groups: Sequence[Group], priors: dict[str, float]) -> list[float]:
    """The Proposer's reward for each group, larger for a quick task. It moves each family's prior mean."""
    usual, rewards = np.mean([group.costs for group in groups]), []
    for group in groups:
        family, (hidden, visible) = group.trial.task.family, group.arms
        prior = priors.get(family, 0.5)
        reward = proposer_reward(hidden, visible, prior_mean=prior) if hidden + visible else 0.0
        rewards.append(reward * math.sqrt(usual / group.costs.mean()) if reward > 0 and usual else reward)
        if hidden:
            priors[family] = 0.9 * prior + 0.1 * float(np.mean(hidden))
    return rewards
