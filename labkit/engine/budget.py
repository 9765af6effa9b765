"""Count tokens and dollars by role, and stop before a cap is passed.

Nominal figures are what the work would cost with no cache; compare methods by those. Spent figures are
what really ran; the caps apply to those.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import polars as pl

from labkit.engine.requests import Reply


class BudgetExceeded(RuntimeError):
    """The next request could pass a cap. What had finished is in the cache."""


@dataclass
class Usage:
    calls: int = 0
    tokens: int = 0
    dollars: float = 0.0

    def add(self, tokens: int, dollars: float) -> None:
        self.calls += 1
        self.tokens += tokens
        self.dollars += dollars


class Budget:
    """Caps shared by every engine that is given this budget. `None` is no cap."""

    def __init__(
        self, *, calls: int | None = None, tokens: int | None = None, dollars: float | None = None
    ) -> None:
        caps = {"calls": calls, "tokens": tokens, "dollars": dollars}
        self.caps = {name: cap for name, cap in caps.items() if cap is not None}
        for name, cap in self.caps.items():
            if not cap >= 0:
                raise ValueError(f"The budget's cap on {name} must be 0 or more, not {cap}.")
        self.nominal: dict[str, Usage] = defaultdict(Usage)
        self.spent: dict[str, Usage] = defaultdict(Usage)

    def charge(self, role: str, replies: Iterable[Reply], *, spent: bool) -> None:
        usage = (self.spent if spent else self.nominal)[role]
        for reply in replies:
            usage.add(reply.input_tokens + reply.output_tokens, reply.cost)

    def affordable(self, worst_cases: Iterable[tuple[int, float]]) -> int:
        """How many of these (tokens, dollars) requests fit, in order. Raises if not even one does."""
        total = Usage(*(sum(getattr(u, name) for u in self.spent.values()) for name in asdict(Usage())))
        count = 0
        for tokens, dollars in worst_cases:
            total.add(tokens, dollars)
            if passed := [f"{cap:g} {name}" for name, cap in self.caps.items() if getattr(total, name) > cap]:
                if count:
                    break
                raise BudgetExceeded(
                    f"The next request could pass the budget of {' and '.join(passed)}. "
                    "Raise it and run again: replies in the cache are not paid for twice."
                )
            count += 1
        return count

    def usage(self) -> pl.DataFrame:
        """One row for each role."""
        return pl.DataFrame(
            {"role": role}
            | asdict(self.nominal[role])
            | {f"spent_{name}": value for name, value in asdict(self.spent[role]).items()}
            for role in sorted({*self.nominal, *self.spent})
        )
