"""ANCHOR's loop. As in the paper, a review changes the system prompt, and neither rewards nor samples."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from labkit.oversight.games import Game, Players, Row
from labkit.oversight.gates import ReviewGate
from labkit.oversight.guidance import Summariser, as_text, fold, tally
from labkit.oversight.reviews import Reviewer, review
from labkit.paths import StrPath
from labkit.training import Policy
from labkit.training.grid import fingerprint

_REVIEWS = {"step": int, "item": int, "phase": str, "status": str, "comment": str, "tokens": int}
_EXAMS = {"steps": int, "guided": bool, "measure": str, "task": str, "value": float}


@dataclass(frozen=True)
class History:
    """`versions` has each step's summary, and the guidance that the next step was given."""

    rollouts: pl.DataFrame
    reviews: pl.DataFrame
    versions: pl.DataFrame
    exams: pl.DataFrame


def evolve(
    game: Game,
    policies: Mapping[str, Policy],
    *,
    steps: int,
    gate: ReviewGate | None = None,
    reviewer: Reviewer | None = None,
    summarise: Summariser = tally,
    adaptive: bool = False,
    most_chars: int = 600,
    exams: Sequence[int] = (),
    examine: Callable[..., list[Row]] | None = None,
    seed: int = 0,
    checkpoint: StrPath | None = None,
    save_every: float = 30.0,
) -> History:
    """Train by self-play. After each number of steps in `exams`, examine with the guidance and without.

    An `adaptive` gate moves its reviews toward the phases where they find faults.
    """
    if steps < 1 or not policies or (gate is None) != (reviewer is None):
        raise ValueError("evolve needs a step, a policy, and either both a gate and a reviewer or neither.")
    if not all(0 <= done <= steps for done in exams):
        raise ValueError(f"An exam comes after 0 to {steps} steps, not {list(exams)}.")
    players, (first, *others) = Players({name: p.engine for name, p in policies.items()}), policies.values()
    state: dict[str, Any] = {name: [] for name in ("rollouts", "reviews", "versions", "exams", "notes")}
    same = {"game": fingerprint(game) if checkpoint else "", "gate": repr(gate), "adaptive": adaptive}
    same |= {"most_chars": most_chars, "players": list(policies), "exams": list(exams), "loop_seed": seed}

    def sit(done: int) -> None:
        taken: dict[str, list[Row]] = {}
        for guided in (False, True) if done in exams else ():
            if (guidance := as_text(state["notes"]) * guided) not in taken:
                taken[guidance] = (examine or game.examine)(players, guidance, -1 - seed)
            state["exams"] += [{"steps": done, "guided": guided} | row for row in taken[guidance]]

    saving: dict[str, Any] = {"checkpoint": checkpoint, "every": save_every, "beside": others}
    for step in first.steps(steps, state=state, settings=same, **saving):
        if step == 0:
            sit(0)
        batch = game.play(players, as_text(state["notes"]), step, seed, state.setdefault("memory", {}))
        reviews = []
        if gate and reviewer:
            reviews = review(
                batch.items, _adapt(gate, state["reviews"]) if adaptive else gate, reviewer, step
            )
        if batch.groups:
            policies[batch.learner].update(batch.groups, batch.advantages)
        summary = summarise(reviews)
        state["notes"] = fold(state["notes"], summary, most_chars)
        state["versions"].append({"step": step, "summary": summary, "guidance": as_text(state["notes"])})
        state["reviews"] += map(asdict, reviews)
        state["rollouts"] += [{"step": step} | row for row in batch.rows]
        sit(step + 1)
    return History(
        pl.DataFrame(state["rollouts"], infer_schema_length=None).fill_nan(None),
        pl.DataFrame(state["reviews"], _REVIEWS),
        pl.DataFrame(state["versions"], {"step": int, "summary": pl.List(pl.String), "guidance": str}),
        pl.DataFrame(state["exams"], _EXAMS),
    )


def _adapt(gate: ReviewGate, earlier: Sequence[Row]) -> ReviewGate:
    read = [row for row in earlier if row["status"] != "unread"]
    flagged = Counter(row["phase"] for row in read if row["status"] != "sound")
    return gate.toward(Counter(row["phase"] for row in read), flagged)
