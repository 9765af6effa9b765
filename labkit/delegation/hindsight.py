"""Trace each request for a revision back to a decision, and write the hint that would have spared it."""

from collections.abc import Iterator
from dataclasses import dataclass

from labkit.delegation.protocol import Decision, Report
from labkit.delegation.trace import Trace, Turn
from labkit.engine import Engine, Message
from labkit.tasks.prompting import chat


@dataclass(frozen=True)
class RevisionRequest:
    """A sub-agent's request for something, and the decisions that came before it."""

    report: Report
    earlier: tuple[Turn, ...]

    def whose_fault(self) -> list[Message]:
        listed = "".join(f"{number}. {turn.meant}\n" for number, turn in enumerate(self.earlier, 1))
        return chat(__package__, "attribute", f"{listed}Request: {self.report}")

    def what_to_know(self, cause: int) -> list[Message]:
        return chat(__package__, "hint", f"Decision: {self.earlier[cause].meant}\nRequest: {self.report}")


@dataclass(frozen=True)
class Hint:
    """`cause` is the number of the decision among the episode's, from 0, and `turn` is that decision."""

    cause: int
    turn: Turn
    text: str

    @property
    def prompt(self) -> list[Message]:
        """What the teacher sees: the decision's own prompt, and the hint."""
        *before, last = self.turn.prompt
        return [*before, last | {"content": f"{last['content']}\nHint: {self.text}"}]


def requests(trace: Trace) -> Iterator[RevisionRequest]:
    """A report that only passes on news, or answers a poll, asks for nothing and is left out."""
    earlier: list[Turn] = []
    for turn in trace.turns:
        if isinstance(turn.meant, Decision):
            earlier.append(turn)
        elif isinstance(report := turn.meant, Report):
            action = report.action
            if action.kind == "revise" and (action.wants, action.scope) != ("none", "keep"):
                yield RevisionRequest(report, tuple(earlier))


def hindsight(engine: Engine, request: RevisionRequest, *, max_tokens: int = 96) -> Hint | None:
    """None if the model gave no whole hint, or named no decision."""
    numbers = [str(number + 1) for number in range(len(request.earlier))]
    cause = 0
    if len(numbers) > 1:
        [[reply]] = engine.generate([request.whose_fault()], choices=numbers, max_tokens=max_tokens)
        if (named := reply.text.strip(" .\n")) not in numbers:
            return None
        cause = numbers.index(named)
    [[reply]] = engine.generate([request.what_to_know(cause)], max_tokens=max_tokens)
    text = " ".join(reply.text.split())
    return Hint(cause, request.earlier[cause], text) if text and reply.status == "ok" else None
