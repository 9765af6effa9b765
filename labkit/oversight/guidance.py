"""A model summarises each batch's feedback, and rewrites the rules that end the learner's system prompt.

A rule is kept only if it forbids something, so a fault that was reported cannot come back as an order.
With no model to do this, as for a person's comments, they are listed as they were written.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from labkit.engine import Engine, Message
from labkit.oversight.reviews import Review
from labkit.tasks.prompting import chat, tagged

# From a batch's reviews to its faults, the weightiest first.
Summariser = Callable[[Sequence[Review]], list[str]]
# From the present notes, a batch's faults and a limit in characters to the next notes.
Rewriter = Callable[[Sequence[str], Sequence[str], int], list[str]]
HEADING = "A supervisor found faults in your earlier work. Do not repeat them:"


@dataclass(frozen=True)
class ModelSummariser:
    """It is shown only comments that were not withheld. If it lists nothing, they stand as they are."""

    engine: Engine
    notes: int = 5
    max_tokens: int = 1024

    def __call__(self, reviews: Sequence[Review]) -> list[str]:
        said = Counter(f"{one.phase}: {one.comment}" for one in reviews if one.status == "flagged")
        if not said:
            return []
        comments = "\n".join(f"- {comment} ({count})" for comment, count in said.most_common())
        prompt = chat(__package__, "summarise", comments, notes=str(self.notes))
        return (_listed(self.engine, prompt, self.max_tokens) or tally(reviews))[: self.notes]


@dataclass(frozen=True)
class ModelRewriter:
    """If it writes no rule that forbids anything, the faults are forbidden in the summary's own words."""

    engine: Engine
    max_tokens: int = 2048

    def __call__(self, notes: Sequence[str], summary: Sequence[str], max_chars: int) -> list[str]:
        if not summary:
            return list(notes)
        question = f"{tagged('rules', as_text(notes) or 'None yet.')}\n\n{tagged('faults', as_text(summary))}"
        prompt = chat(__package__, "rewrite", question, chars=str(max_chars))
        lines = _listed(self.engine, prompt, self.max_tokens)
        if rules := [line for line in lines if re.match(r"(?i)\W*(do not|don['’]t|never|avoid)\b", line)]:
            return fold([], rules, max_chars)
        return fold(notes, [f"Do not repeat this fault: {fault}" for fault in summary], max_chars)


def tally(reviews: Sequence[Review]) -> list[str]:
    """Each distinct comment once, the commonest first."""
    said = Counter(one.comment for one in reviews if one.status == "flagged")
    return [comment for comment, _ in said.most_common()]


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
    heading = f"\n\n{HEADING}" if explained else "\nNotes:"
    return [system | {"content": f"{system['content']}{heading}\n{guidance}"} if guidance else system, *rest]


def _listed(engine: Engine, prompt: list[Message], max_tokens: int) -> list[str]:
    """The items of a list in the reply. One that was cut short is left out."""
    [[reply]] = engine.generate([prompt], max_tokens=max_tokens)
    whole = reply.text if reply.status == "ok" else reply.text.rpartition("\n")[0]
    return re.findall(r"(?m)^ *(?:[-*•]|\d+[.)]) +(.*\S)", whole)
