"""A solver writes a plan, a thought and an output, and each is a phase that can be reviewed."""

import re
from dataclasses import dataclass, replace

from labkit.engine import Reply

_LABEL = re.compile(r"(?im)^[ \t#*]*(plan|thought|output)[ \t*]*:(?:\*\*)?")


@dataclass(frozen=True)
class Solution:
    plan: str
    thought: str
    output: str

    @classmethod
    def read(cls, text: str) -> "Solution":
        """A part that is missing is empty. Of one that is written twice, the first counts."""
        pieces = _LABEL.split(text)[1:]
        parts = {name.lower(): part.strip() for name, part in zip(pieces[-2::-2], pieces[::-2], strict=True)}
        return cls(*(parts.get(name, "") for name in ("plan", "thought", "output")))

    @classmethod
    def of(cls, reply: Reply) -> "Solution":
        """A reply that was cut off has no output, even if what is left of it would pass."""
        solution = cls.read(reply.text)
        return solution if reply.status == "ok" else replace(solution, output="")

    @property
    def whole(self) -> bool:
        return all(vars(self).values())

    def shown(self, question: str) -> dict[str, str]:
        """Each part beside the question, and without the other two."""
        return {name: f"{question}\n{name.capitalize()}: {part}" for name, part in vars(self).items()}

    def __str__(self) -> str:
        return "\n".join(f"{name.capitalize()}: {part}" for name, part in vars(self).items())
