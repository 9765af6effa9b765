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

    minute: int
    speaker: str
    prompt: list[Message]
    reply: Reply
    meant: Call | Report | Decision | None = None
    result: str = ""
    failed: bool = False


@dataclass
class Trace:
    """`fault` is what the judge found wrong. After an outage, `error` says why nothing was judged."""

    turns: list[Turn] = field(default_factory=list)
    notifications: list[tuple[int, str]] = field(default_factory=list)
    steps: int = 0
    answer: str = ""
    fault: str = ""
    error: str = ""
    out_of_steps: bool = False

    @property
    def score(self) -> float | None:
        return None if self.error else float(not self.fault)

    @property
    def decisions(self) -> list[Turn]:
        return [turn for turn in self.turns if isinstance(turn.meant, Decision)]

    def row(self) -> dict[str, Any]:
        """Tokens count each reply's whole prompt, as an endpoint bills them, and the orchestrator's too."""
        tokens = [turn.reply.input_tokens + turn.reply.output_tokens for turn in self.turns]
        own = [count for count, turn in zip(tokens, self.turns, strict=True) if turn.speaker == ORCHESTRATOR]
        wrong = "out of steps" if self.out_of_steps else "wrong"
        return {
            "score": self.score,
            "status": "error" if self.error else wrong if self.fault else "right",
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
        lines = [
            (turn.minute, turn.speaker, turn.reply.text.strip() + f"  → {turn.result}" * bool(turn.result))
            for turn in self.turns
        ]
        lines += [(minute, "world", text) for minute, text in self.notifications]
        told = [
            f"{minute:3} {who:13} {text}" for minute, who, text in sorted(lines, key=lambda line: line[0])
        ]
        return "\n".join([*told, f"Failed: {why}" if (why := self.error or self.fault) else "Passed."])
