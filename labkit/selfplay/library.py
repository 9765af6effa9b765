"""The outer loop's cards: which to show, which to test, and when each is admitted, withdrawn or replaced."""

import random
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Self

from labkit.library import SectionIndex, Skill
from labkit.selfplay.withdrawal import SkillLedger
from labkit.tasks import Task

_SHOWN, _CAPACITY = 3, 30


@dataclass(frozen=True)
class Trial:
    """A task, the cards that its visible arm sees, and the one of them that its hidden arm does not."""

    task: Task
    cards: tuple[Skill, ...] = ()
    tested: str | None = None


class SkillLibrary:
    """A card's status is "trial", "admitted" or "withdrawn"."""

    def __init__(self, cards: Sequence[Skill] = (), ledger: SkillLedger | None = None) -> None:
        self.cards, self.ledger = {card.name: card for card in cards}, ledger or SkillLedger()
        if len(self.cards) < len(cards) or len(cards) > _CAPACITY:
            raise ValueError(f"There may be at most {_CAPACITY} cards, each with its own name.")
        self.status = dict.fromkeys(self.cards, "trial")

    def shown(self, task: Task) -> tuple[Skill, ...]:
        """The three cards in use that best match the task."""
        return tuple(card for card in self._matching(task) if self.status[card.name] != "withdrawn")[:_SHOWN]

    def assign(self, tasks: Sequence[Task], rng: random.Random, *, audited: float = 0.3) -> list[Trial]:
        """Each task's cards, with one under test. The `audited` share test a withdrawn card instead."""
        trials = []
        for task in tasks:
            found, shown = self._matching(task), self.shown(task)
            retired = [card for card in found if self.status[card.name] == "withdrawn"][:_SHOWN]
            if retired and rng.random() < audited:
                again = rng.choice(retired)
                cards = tuple(card for card in found if card == again or card in shown[: _SHOWN - 1])
                trials.append(Trial(task, cards, again.name))
            else:
                tested = self.ledger.next_to_test([card.name for card in shown]) if shown else None
                trials.append(Trial(task, shown, tested))
        return trials

    def withdrawing(self, names: Iterable[str]) -> Self:
        """A copy in which these cards are withdrawn."""
        library = deepcopy(self)
        library.status |= dict.fromkeys(names, "withdrawn")
        return library

    def settle(self, decide: Callable[[SkillLedger, str], str] = SkillLedger.decide) -> None:
        """End a cycle. An undecided card stays as it was, so a withdrawn one returns only by admission."""
        for name, status in self.status.items():
            self.status[name] = {"withdraw": "withdrawn", "admit": "admitted"}.get(
                decide(self.ledger, name), status
            )
        self.ledger.next_cycle()

    def add(self, card: Skill) -> None:
        """On trial, with no evidence. On a full library it replaces the card with the lowest mean gain."""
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
        library = cls([Skill(**card) for card in stored["cards"]], SkillLedger.from_dict(stored["ledger"]))
        library.status = dict(stored["status"])
        return library

    def _matching(self, task: Task) -> list[Skill]:
        hits = _index(tuple(self.cards.values())).search(task.prompt, _CAPACITY) if self.cards else []
        return [self.cards[hit.source] for hit in hits]


@lru_cache(maxsize=4)
def _index(cards: tuple[Skill, ...]) -> SectionIndex:
    """Only descriptions are searched: the advice names roles, which say nothing of the task."""
    return SectionIndex(Skill("", card.description, "", card.name) for card in cards)
