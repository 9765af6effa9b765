"""A language model as reviewer, and a control that keeps a reviewer's timing but not its meaning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from labkit.engine import Engine, Reply
from labkit.engine.requests import digest
from labkit.oversight.reviews import Evidence, Reviewer
from labkit.tasks.prompting import chat

_ASIDES = (
    "Rivers run downhill, and most of them reach the sea.",
    "Bread goes stale in a day or two.",
    "Autumn brings rain to the western hills.",
    "Owls hunt quietly after the sun has set.",
    "Wool stays warm even when it is wet.",
)


@dataclass(frozen=True)
class ModelReviewer:
    engine: Engine
    max_tokens: int = 48

    def __call__(self, evidence: Sequence[Evidence]) -> list[Reply]:
        prompts = [chat(__package__, "review", f"Phase: {one.phase}\n{one.text}") for one in evidence]
        replies = [reply for [reply] in self.engine.generate(prompts, max_tokens=self.max_tokens)]
        return [replace(reply, text=_fault(reply.text)) for reply in replies]


def placebo(reviewer: Reviewer) -> Reviewer:
    """It comments where the reviewer does, in as many words, on something else."""

    def irrelevant(evidence: Sequence[Evidence]) -> list[str | Reply | None]:
        return [
            replace(said, text=aside(said.text)) if isinstance(said, Reply) else said and aside(said)
            for said in reviewer(evidence)
        ]

    return irrelevant


def aside(comment: str) -> str:
    """Equal comments get equal asides, so that a summary merges them as it would have the comments."""
    first = int(digest(comment), 16) % len(_ASIDES)
    words = " ".join(_ASIDES[first:] + _ASIDES[:first]).split()
    return " ".join(islice(cycle(words), len(comment.split())))


def _fault(text: str) -> str:
    if re.match(r"(?i)\W*(sound|ok|okay|fine|none|no (faults?|problems?|issues?|errors?))\b", text):
        return ""
    return re.sub(r"(?i)^\W*fault\W*", "", text)
