"""A language model as reviewer, and a control that keeps a reviewer's timing but not its meaning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from labkit.engine import Engine, Message, Reply
from labkit.engine.requests import digest
from labkit.oversight.reviews import Evidence, Reviewer
from labkit.tasks.prompting import chat, tagged

_ASIDES = (
    "Rivers run downhill, and most of them reach the sea.",
    "Bread goes stale in a day or two.",
    "Autumn brings rain to the western hills.",
    "Owls hunt quietly after the sun has set.",
    "Wool stays warm even when it is wet.",
)


@dataclass(frozen=True)
class ModelReviewer:
    """A reply with no verdict leaves the work unread."""

    engine: Engine
    max_tokens: int = 1024

    def __call__(self, evidence: Sequence[Evidence]) -> list[Reply]:
        groups = self.engine.generate(list(map(self.prompt, evidence)), max_tokens=self.max_tokens)
        return [_verdict(reply) for [reply] in groups]

    def prompt(self, evidence: Evidence) -> list[Message]:
        return chat(__package__, "review", f"Phase: {evidence.phase}\n{tagged('work', str(evidence))}")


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


def _verdict(reply: Reply) -> Reply:
    """The reply with its comment as its text, which is empty if the work is sound."""
    sound = r"(?:sound|ok|okay|fine|none|no (?:faults?|problems?|issues?|errors?))\b"
    verdicts = re.findall(rf"(?im)(?:^\W*(?:verdict\W*)?{sound}|\bfault[ *]*:[\s*]*(.+))", reply.text)
    if not verdicts or reply.missing:
        return replace(reply, error=reply.error or "The review has no verdict.")
    comment = verdicts[-1].strip("* ")
    return replace(reply, text="" if re.fullmatch(rf"(?i){sound}\W*", comment) else comment)
