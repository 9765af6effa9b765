"""The outer loop's cards: which to show, which to test, and when each is admitted, withdrawn or replaced."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from labkit.library import SectionIndex, Skill
from labkit.selfplay.withdrawal import SkillLedger
from labkit.tasks import Task

_SHOWN, _AUDITED_SHARE, _CAPACITY = 3, 0.3, 30


@dataclass(frozen=True)
class Trial:
    """A task, the cards that its visible arm sees, and the one of them that its hidden arm does not."""

    task: Task
    cards: tuple[Skill, ...] = ()
    tested: str | None = None


class Shelf:
    """A card's status is "trial", "admitted" or "withdrawn"."""

    def __init__(self, cards: Sequence[Skill], ledger: SkillLedger) -> None:
        self.cards, self.ledger = {card.name: card for card in cards}, ledger
        if len(self.cards) < len(cards) or len(cards) > _CAPACITY:
            raise ValueError(f"There may be at most {_CAPACITY} cards, each with its own name.")
        self.status = dict.fromkeys(self.cards, "trial")

    def assign(self, tasks: Sequence[Task], rng: random.Random) -> list[Trial]:
        """The three best cards in use, with one under test. Some tasks test a withdrawn card instead."""
        # Only the description is searched: the advice names roles, which say nothing of the task.
        findable = [Skill("", card.description, "", name) for name, card in self.cards.items()]
        index = SectionIndex(findable) if findable else None
        trials = []
        for task in tasks:
            found = [hit.source for hit in index.search(task.prompt, _CAPACITY)] if index else []
            shown = [name for name in found if self.status[name] != "withdrawn"][:_SHOWN]
            retired = [name for name in found if self.status[name] == "withdrawn"][:_SHOWN]
            if retired and rng.random() < _AUDITED_SHARE:
                tested: str | None = rng.choice(retired)
                shown = [name for name in found if name == tested or name in shown[: _SHOWN - 1]]
            else:
                tested = self.ledger.next_to_test(shown) if shown else None
            trials.append(Trial(task, tuple(self.cards[name] for name in shown), tested))
        return trials

    def settle(self, decide: Callable[[SkillLedger, str], str] = SkillLedger.decide) -> None:
        """End a cycle. An undecided card stays as it was, so a withdrawn one returns only by admission."""
        for name, status in self.status.items():
            self.status[name] = {"withdraw": "withdrawn", "admit": "admitted"}.get(
                decide(self.ledger, name), status
            )
        self.ledger.next_cycle()

    def add(self, card: Skill) -> None:
        """On trial, with no evidence. On a full shelf it replaces the card with the lowest mean gain."""
        if card.name in self.cards:
            return
        if len(self.cards) == _CAPACITY:
            worst = min(self.cards, key=lambda name: (g := self.ledger.gains(name)).sum() / max(len(g), 1))
            del self.cards[worst], self.status[worst]
            self.ledger.forget(worst)
        self.cards[card.name], self.status[card.name] = card, "trial"

    def to_dict(self) -> dict[str, Any]:
        return {
            "cards": list(map(asdict, self.cards.values())),
            "status": self.status,
            "ledger": self.ledger.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        shelf = cls([Skill(**card) for card in stored["cards"]], SkillLedger.from_dict(stored["ledger"]))
        shelf.status = dict(stored["status"])
        return shelf
