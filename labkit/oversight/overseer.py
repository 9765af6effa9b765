"""A gate, a reviewer and a summariser, for a training loop other than ANCHOR's own."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from labkit.library import Skill
from labkit.oversight.gates import ReviewGate
from labkit.oversight.guidance import Summariser, as_text, fold, tally
from labkit.oversight.reviews import Reviewer, review
from labkit.tasks.items import Item


@dataclass(frozen=True)
class Overseer:
    gate: ReviewGate
    reviewer: Reviewer
    summarise: Summariser = tally
    most_chars: int = 600

    def __call__(self, items: Sequence[Item], step: int, memory: dict[str, Any]) -> str:
        """Review a share of the items, and return the guidance for the next step."""
        reviews = review(items, self.gate, self.reviewer, step)
        memory.setdefault("reviews", []).extend(map(asdict, reviews))
        memory["notes"] = fold(memory.get("notes", []), self.summarise(reviews), self.most_chars)
        return as_text(memory["notes"])

    def admits(self, card: Skill) -> bool:
        """Every card is reviewed, as a plan, whatever the gate. One that goes unread stays out."""
        item = Item({"plan": f"{card.description}\nPlan: {card.advice}"})
        [verdict] = review([item], ReviewGate(1), self.reviewer, 0)
        return verdict.status == "sound"
