"""Measure a Director with fresh rollouts, which train nothing and count toward no card's evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from labkit.engine import run_episodes
from labkit.engine.requests import digest
from labkit.selfplay.director import Director
from labkit.selfplay.graph import Graph
from labkit.selfplay.library import SkillLibrary
from labkit.selfplay.workers import Workers
from labkit.tasks import Task

Rows = list[dict[str, Any]]


def zero_skill_graphs(director: Director, tasks: Sequence[Task]) -> pl.DataFrame:
    """The graph that the Director builds for each task, greedily and with no cards, as JSON."""
    designs = run_episodes(director.design(task) for task in tasks)
    return pl.DataFrame({"task": [t.id for t in tasks], "graph": [d.graph.to_json() for d in designs]})


def run_graphs(workers: Workers, graphs: pl.DataFrame, tasks: Sequence[Task]) -> pl.DataFrame:
    """Run those of the graphs that are for these tasks, on any Workers with the same names for models."""
    by_id = {task.id: task for task in tasks}
    distinct = graphs.select("task", "graph").filter(pl.col("task").is_in(by_id)).unique(maintain_order=True)
    ran = workers.run(
        [(by_id[task], Graph.from_json(text, workers.rules())) for task, text in distinct.rows()]
    )
    return graphs.join(ran.with_columns(distinct["graph"]), on=["task", "graph"], maintain_order="left")


@dataclass(frozen=True)
class Probes:
    """Zero-skill success `every` so many cycles, and `samples` rollouts on each side of a change of cards.

    The weights are the same on both sides of a change, and the cards are the same between two changes.
    So the effect of the cards and that of training are each measured with the other held still.
    """

    director: Director
    workers: Workers
    tasks: Sequence[Task]
    every: int
    events: Sequence[str] = ("start", "withdrawal", "arrival", "end")  # the changes that are measured
    samples: int = 4
    seed: int = 0

    def start(self, library: SkillLibrary) -> Rows:
        return self._zero_skill(0) + self._change(0, "start", SkillLibrary(), library)

    def after_cycle(self, done: int, before: SkillLibrary, after: SkillLibrary) -> Rows:
        """A card arrives when it is distilled or reinstated, which is measured apart from withdrawals."""
        between = before.withdrawing(name for name in before.cards if after.status.get(name) == "withdrawn")
        rows = self._change(done, "withdrawal", before, between) + self._change(
            done, "arrival", between, after
        )
        return rows + (self._zero_skill(done) if done % self.every == 0 else [])

    def end(self, done: int, library: SkillLibrary) -> Rows:
        """Whatever cards are left go too."""
        return self._change(done, "end", library, SkillLibrary()) + (
            self._zero_skill(done) if done % self.every else []
        )

    def _zero_skill(self, done: int) -> Rows:
        ran = run_graphs(self.workers, zero_skill_graphs(self.director, self.tasks), self.tasks)
        return ran.select(
            "task", "family", "graph", "score", cycle=done, event=pl.lit("zero-skill")
        ).to_dicts()

    def _change(self, done: int, event: str, before: SkillLibrary, after: SkillLibrary) -> Rows:
        if event not in self.events:
            return []
        shown = {task: (before.shown(task), after.shown(task)) for task in self.tasks}
        slots = [
            (task, side, cards, sample)
            for task, (old, new) in shown.items()
            if old != new or event in ("start", "end")
            for side, cards in (("before", old), ("after", new))
            for sample in range(self.samples)
        ]
        if not slots:
            return []
        designs = run_episodes(
            self.director.design(
                task, cards, temperature=1.0, seed=int(digest(self.seed, done, event, side, n), 16)
            )
            for task, side, cards, n in slots
        )
        ran = self.workers.run([(slot[0], design.graph) for slot, design in zip(slots, designs, strict=True)])
        gone = {task: [card.name for card in old if card not in new] for task, (old, new) in shown.items()}
        return [
            {"task": task.id, "family": task.family, "score": score, "cycle": done, "event": event}
            | {"side": side, "sample": sample, "gone": " ".join(gone[task])}
            for (task, side, _, sample), score in zip(slots, ran["score"], strict=True)
        ]
