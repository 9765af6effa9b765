"""The supervisor's side of a step: review a share of the work, summarise, and rewrite the guidance."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from labkit.library import Skill
from labkit.oversight.gates import ReviewGate
from labkit.oversight.guidance import (
    ModelRewriter,
    ModelSummariser,
    Rewriter,
    Summariser,
    as_text,
    fold,
    tally,
)
from labkit.oversight.reviewers import ModelReviewer
from labkit.oversight.reviews import Review, Reviewer, review
from labkit.tasks.items import Item


@dataclass(frozen=True)
class Overseer:
    """A model that reviews also summarises and rewrites, unless those steps are given."""

    gate: ReviewGate
    reviewer: Reviewer
    summarise: Summariser | None = None
    most_chars: int = 600
    rewrite: Rewriter | None = None

    def revise(self, notes: Sequence[str], reviews: Sequence[Review]) -> tuple[list[str], list[str]]:
        """The batch's summary, and the next notes."""
        engine = self.reviewer.engine if isinstance(self.reviewer, ModelReviewer) else None
        summarise = self.summarise or (ModelSummariser(engine) if engine else tally)
        rewrite = self.rewrite or (ModelRewriter(engine) if engine else fold)
        summary = summarise(reviews)
        return summary, rewrite(notes, summary, self.most_chars)

    def __call__(self, items: Sequence[Item], step: int, memory: dict[str, Any], statistics: str = "") -> str:
        """For another training loop than ANCHOR's: the guidance for the next step."""
        reviews = review(items, self.gate, self.reviewer, step, statistics)
        memory["summary"], memory["notes"] = self.revise(memory.get("notes", []), reviews)
        memory.setdefault("reviews", []).extend(map(asdict, reviews))
        return as_text(memory["notes"])

    def admits(self, card: Skill) -> bool:
        """Every card is reviewed, as a plan, whatever the gate. One that goes unread stays out."""
        item = Item({"plan": f"{card.description}\nPlan: {card.advice}"})
        [verdict] = review([item], ReviewGate(1), self.reviewer, 0)
        return verdict.status == "sound"
