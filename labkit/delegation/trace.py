"""The record of one episode."""

from dataclasses import dataclass, field
from typing import Any

from labkit.delegation.calls import Call
from labkit.delegation.protocol import Decision, Report
from labkit.engine import Message, Reply

ORCHESTRATOR = "orchestrator"


@dataclass
class Turn:
    """One reply, which ended at `minute`. `meant` is what came of it, and is None if it was malformed."""

    minute: float
    speaker: str
    prompt: list[Message]
    reply: Reply
    meant: Call | Report | Decision | None = None
    result: str = ""
    failed: bool = False

    def __str__(self) -> str:
        """What it said, with any thought, and what came of that."""
        calls = (str(Call(call.name, (), call.arguments)) for call in self.reply.tool_calls)
        said = "\n".join([self.reply.text, *calls]).strip()
        return f"{said}  → {self.result}" if self.result else said


@dataclass
class Trace:
    """`fault` is what the judge found wrong. After an outage, `error` says why nothing was judged."""

    goal: str = ""
    turns: list[Turn] = field(default_factory=list)
    notifications: list[tuple[float, str]] = field(default_factory=list)
    steps: int = 0
    answer: str = ""
    fault: str = ""
    error: str = ""
    out_of_steps: bool = False
    stopped: str = ""  # by the world
    judged: bool = False

    @property
    def score(self) -> float | None:
        return float(not self.fault) if self.judged else None

    @property
    def ending(self) -> str:
        """Why the episode ended, and how it was judged."""
        if self.error:
            return f"No reply came: {self.error}"
        ended = f"Ended with the answer {self.answer!r}." if self.answer else "Ended with no answer."
        verdict = f"Failed: {self.fault}" if self.fault else "Passed." if self.judged else "Not judged."
        spent = f"All {self.steps} steps were spent." if self.out_of_steps else ""
        return f"{self.stopped or spent or ended} {verdict}"

    @property
    def timeline(self) -> list[Turn | tuple[float, str]]:
        """Turns and notifications, in order. News comes after the reply during which it arrived."""
        events: list[Turn | tuple[float, str]] = [*self.turns, *self.notifications]
        return sorted(events, key=lambda event: event.minute if isinstance(event, Turn) else event[0])

    @property
    def decisions(self) -> list[Turn]:
        return [turn for turn in self.turns if isinstance(turn.meant, Decision)]

    def row(self) -> dict[str, Any]:
        """Tokens count each reply's whole prompt, as an endpoint bills them, and the orchestrator's too."""
        tokens = [turn.reply.input_tokens + turn.reply.output_tokens for turn in self.turns]
        own = [count for count, turn in zip(tokens, self.turns, strict=True) if turn.speaker == ORCHESTRATOR]
        wrong = "out of steps" if self.out_of_steps else "wrong" if self.judged else "not judged"
        return {
            "score": self.score,
            "status": "error" if self.error else "right" if self.score else wrong,
            "fault": self.error or self.fault,
            "steps": self.steps,
            "agents": len({turn.speaker for turn in self.turns} - {ORCHESTRATOR}),
            "tokens": sum(tokens),
            "orchestrator_tokens": sum(own),
            "dollars": sum(turn.reply.cost for turn in self.turns),
            "malformed": sum(turn.meant is None for turn in self.turns),
            "truncated": sum(turn.reply.status == "truncated" for turn in self.turns),
        }

    def __str__(self) -> str:
        lines = []
        for event in self.timeline:
            minute, speaker, text = (
                (event.minute, event.speaker, event)
                if isinstance(event, Turn)
                else (event[0], "world", event[1])
            )
            lines.append(f"{round(minute, 2):3g} {speaker:13} {text}")
        return "\n".join([*lines, self.ending])
