"""Each batch's comments are summarised, and the summary is folded into a system prompt of bounded length."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from labkit.engine import Engine, Message
from labkit.oversight.reviews import Review
from labkit.tasks.prompting import chat

# From a batch's reviews to its notes, the weightiest first.
Summariser = Callable[[Sequence[Review]], list[str]]


def tally(reviews: Sequence[Review]) -> list[str]:
    """Each distinct comment once, the commonest first."""
    said = Counter(f"{one.phase}: {one.comment}" for one in reviews if one.status == "flagged")
    return [note for note, _ in said.most_common()]


@dataclass(frozen=True)
class ModelSummariser:
    """It is shown only comments that were not withheld. If it lists nothing, they stand as they are."""

    engine: Engine
    notes: int = 2
    max_tokens: int = 64

    def __call__(self, reviews: Sequence[Review]) -> list[str]:
        if not (comments := tally(reviews)):
            return []
        prompt = chat(__package__, "summarise", as_text(comments), notes=str(self.notes))
        [[reply]] = self.engine.generate([prompt], max_tokens=self.max_tokens)
        whole = reply.text if reply.status == "ok" else reply.text.rpartition("\n")[0]
        return (re.findall(r"(?m)^ *(?:[-*•]|\d+[.)]) +(.*\S)", whole) or comments)[: self.notes]


def fold(notes: Sequence[str], summary: Sequence[str], max_chars: int) -> list[str]:
    """The summary, then the earlier notes. Those that have gone longest without being raised give way."""
    if max_chars < 20:
        raise ValueError(f"Guidance needs room for at least 20 characters, not {max_chars}.")
    kept: list[str] = []
    room = max_chars - len(as_text([""]))
    for note in dict.fromkeys(n if len(n) <= room else f"{n[: room - 1]}…" for n in (*summary, *notes)):
        if len(as_text([*kept, note])) > max_chars:
            break
        kept.append(note)
    return kept


def as_text(notes: Sequence[str]) -> str:
    """In a fixed order, so that the prompt changes only when the set of notes does."""
    return "\n".join(f"- {note}" for note in sorted(notes))


def guided(role: str, question: str, guidance: str, *, explained: bool) -> list[Message]:
    """A role's prompt. A warm-started model needs nothing `explained`."""
    system, *rest = chat(__package__, f"{role}_explained" if explained else role, question)
    return [system | {"content": f"{system['content']}\nNotes:\n{guidance}"} if guidance else system, *rest]
