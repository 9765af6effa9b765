"""What self-play carries from one cycle to the next, and the records that it leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from labkit.engine.requests import digest
from labkit.library import Skill
from labkit.selfplay.curriculum import Proposer
from labkit.selfplay.groups import Group
from labkit.selfplay.library import SkillLibrary
from labkit.selfplay.probes import Probes, Rows
from labkit.selfplay.withdrawal import SkillLedger
from labkit.tasks import Task

_PLAIN = ("priors", "guidance", "supervisor")


@dataclass(frozen=True)
class Outcome:
    """In each frame, `cycle` counts from 1, and 0 is before training."""

    rollouts: pl.DataFrame
    cards: pl.DataFrame  # each card's status and gain after each cycle
    probes: pl.DataFrame
    library: SkillLibrary
    offered: pl.DataFrame  # each first or new card, and whether its review let it enter
    reviews: pl.DataFrame
    guidance: str  # the supervisor's last


class State:
    def __init__(
        self,
        tasks: Sequence[Task],
        cards: Sequence[Skill],
        ledger: SkillLedger,
        review_card: Callable[[Skill], bool],
        probes: Probes | None,
    ) -> None:
        self.review_card, self.probes = review_card, probes
        self.records: dict[str, Rows] = {"rollouts": [], "cards": [], "probes": [], "offered": []}
        self.library = SkillLibrary([card for card in cards if self.offer(card, 0)], ledger)
        self.proposer = Proposer(tasks)
        self.priors: dict[str, Any] = {}  # of each family's success rate
        self.guidance = ""
        self.supervisor: dict[str, Any] = {}  # its memory
        self.start = digest(self._learnt() | {"priors": {}}, [task.prompt for task in tasks])
        self.records["probes"] += probes.start(self.library) if probes else []

    def offer(self, card: Skill, cycle: int) -> bool:
        """Whether the card's review lets it enter."""
        entered = self.review_card(card)
        row = {"cycle": cycle, "card": card.name, "advice": card.advice, "entered": entered}
        self.records["offered"].append(row)
        return entered

    def log(self, cycle: int, groups: Sequence[Group], before: SkillLibrary) -> None:
        """Record a cycle. `before` is the library as the cycle found it."""
        if self.probes:
            self.records["probes"] += self.probes.after_cycle(cycle, before, self.library)
        for number, group in enumerate(groups):
            about = {"cycle": cycle, "group": number, "tested": group.trial.tested}
            self.records["rollouts"] += [about | record for record in group.records]
        for name, card in self.library.cards.items():
            row = {"cycle": cycle, "card": name, "advice": card.body, "status": self.library.status[name]}
            self.records["cards"].append(row | self.library.ledger.summary(name))

    def outcome(self, cycles: int) -> Outcome:
        last_probes = self.probes.end(cycles, self.library) if self.probes else []
        records = self.records | {"probes": self.records["probes"] + last_probes}
        frames = {name: pl.DataFrame(rows, infer_schema_length=None) for name, rows in records.items()}
        reviews = pl.DataFrame(self.supervisor.get("reviews"))
        return Outcome(**frames, library=self.library, reviews=reviews, guidance=self.guidance)

    def state_dict(self) -> dict[str, Any]:
        return self._learnt() | self.records | {name: getattr(self, name) for name in _PLAIN}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self.library = SkillLibrary.from_dict(stored["shelf"])
        self.proposer.weights_f = np.array(stored["proposer"])
        self.records = {name: stored[name] for name in self.records}
        vars(self).update({name: stored[name] for name in _PLAIN})

    def _learnt(self) -> dict[str, Any]:
        return {"shelf": self.library.to_dict(), "proposer": self.proposer.weights_f.tolist()}
