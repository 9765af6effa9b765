"""Withhold a tool or a fact from a sub-agent, and time the recovery."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from labkit.delegation.protocol import Decision
from labkit.delegation.trace import Trace


@dataclass
class Withhold:
    """One episode's `tamper`. It strikes the first delegation with that part, from number `after` on."""

    part: Literal["tool", "fact"]
    after: int = 0
    seed: int | str = 0
    withheld: str = ""
    number: int | None = None  # of the decision that it struck

    def __post_init__(self) -> None:
        if self.part not in ("tool", "fact"):
            raise ValueError(f"part must be 'tool' or 'fact', not {self.part!r}.")

    def __call__(self, decision: Decision, number: int) -> Decision:
        has = decision.tools if self.part == "tool" else decision.context
        if self.withheld or number < self.after or decision.kind != "delegate" or not has:
            return decision
        self.number = number
        if self.part == "fact":
            self.withheld = decision.context
            return replace(decision, context="")
        self.withheld = random.Random(self.seed).choice(has)
        return replace(decision, tools=tuple(name for name in has if name != self.withheld))

    def recovery(self, trace: Trace) -> float | None:
        """Minutes until a later decision gave it, word for word, or None if none did."""
        if self.number is None:
            return None
        since = trace.decisions[self.number :]
        for turn in since[1:]:
            given = turn.meant
            assert isinstance(given, Decision)
            told = f"{given.instruction} {given.context}"
            if self.withheld in ((given.tools or ()) if self.part == "tool" else told):
                return turn.minute - since[0].minute
        return None
