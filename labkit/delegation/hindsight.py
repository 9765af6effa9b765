"""Trace each request for a revision back to a decision, if any is to blame, and write a hint for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from labkit.delegation.protocol import Decision, Report
from labkit.delegation.trace import Trace, Turn
from labkit.engine import Engine, Message
from labkit.tasks.prompting import chat, read_fields, shorten

_RESULT_CHARS = 600  # of each result and notification in a trajectory


@dataclass(frozen=True)
class RevisionRequest:
    """A sub-agent's request for something, in its episode, and the decisions that came before it."""

    trace: Trace
    turn: Turn
    report: Report
    earlier: tuple[Turn, ...]

    def prompt(self, *, explained: bool = True) -> list[Message]:
        """The goal and the whole trajectory. The decisions that may be blamed are numbered."""
        labels = {id(turn): f"Decision {number}" for number, turn in enumerate(self.earlier, 1)}
        labels[id(self.turn)] = "Request"
        lines = [f"Goal: {self.trace.goal}"]
        for event in self.trace.timeline:
            if isinstance(event, Turn):
                result = f" → {shorten(event.result, _RESULT_CHARS)}" if event.result else ""
                lines.append(f"{labels.get(id(event), event.speaker)}: {event.meant or '?'}{result}")
            else:
                lines.append(f"News: {shorten(event[1], _RESULT_CHARS)}")
        return chat(__package__, "hindsight_explained" if explained else "hindsight", "\n".join(lines))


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
            if action.kind == "revise" and (action.wants, action.scope, action.request) != (
                "none",
                "keep",
                "",
            ):
                yield RevisionRequest(trace, turn, report, tuple(earlier))


def hindsight(
    engine: Engine, request: RevisionRequest, *, explained: bool = True, max_tokens: int = 1024
) -> Hint | None:
    """None if the model blames no decision, or gives no whole hint."""
    [[reply]] = engine.generate([request.prompt(explained=explained)], max_tokens=max_tokens)
    fields = read_fields(reply.text, "cause", "hint")
    named = re.match(r"(?i)\W*(?:decision\W*)?(\d{1,4})\b", fields.get("cause", ""))
    text = " ".join(fields.get("hint", "").split())
    if not (named and 1 <= int(named[1]) <= len(request.earlier) and text and reply.status == "ok"):
        return None
    return Hint(int(named[1]) - 1, request.earlier[int(named[1]) - 1], text)
