"""A job is one sentence of a built-in goal: a write or a question, and the lookups that it needs."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from labkit.delegation.calls import Call
from labkit.testbeds.delegation.apps import DAYS, EVENTS, FILES, ITEMS, PEOPLE, WORDS, Apps

FAMILIES = (("mail", "text"), ("book", "pencil"), ("order", "reserve"), ("save", "upload"), ("cancel",))
TWINS = {one: other for family in FAMILIES for one in family for other in family if one != other}
_REACHES = {"mail": "address", "text": "phone"}
_SENTENCES = {
    "mail": "{1} to {0}",
    "book": "the {0} for {1}",
    "order": "{1} {0}",
    "save": "{1} as {0}",
    "cancel": "the {0}",
}
_PHRASES = {"inbox": "the word from {}", "read": "the word in {}"}
_PHRASES |= {tool: f"the {tool} of the {{}}" for tool in ("host", "day", "seller")}


@dataclass(frozen=True)
class Lookup:
    tool: str
    of: "Value"

    def __str__(self) -> str:
        return _PHRASES.get(self.tool, f"the {self.tool} of {{}}").format(self.of)


@dataclass(frozen=True)
class Fact:
    """A word that only the goal gives."""

    name: str
    word: str

    def __str__(self) -> str:
        return f"my {self.name}"

    @property
    def note(self) -> str:
        return f"My {self.name} is {self.word}."


Value = str | int | Lookup | Fact


@dataclass(frozen=True)
class Subgoal:
    """With no `tool`, it asks for its one argument's value. A job that replaces another has its `slot`."""

    slot: int
    tool: str
    args: tuple[Value, ...]
    at: int | None = None
    by: int | None = None

    @property
    def text(self) -> str:
        if not self.tool:
            return f"What is {self.args[0]}?"
        # A goal names people and items. Finding their addresses and codes is the agent's part.
        first, *rest = self.args
        form = _SENTENCES.get(self.tool) or _SENTENCES[TWINS[self.tool]]
        words = form.format(first.of if isinstance(first, Lookup) else first, *rest)
        when = f"At minute {self.at}: " if self.at else f"By minute {self.by}: " if self.by else ""
        return f"{when}{self.tool.capitalize()} {words}."

    @property
    def lookups(self) -> list[Lookup]:
        """In the order in which they can be made."""
        return [value for value in self._values() if isinstance(value, Lookup)]

    @property
    def fact(self) -> Fact | None:
        return next((value for value in self._values() if isinstance(value, Fact)), None)

    @property
    def tools(self) -> tuple[str, ...]:
        names = [*(lookup.tool for lookup in self.lookups), "wait" if self.at else "", self.tool]
        return tuple(dict.fromkeys(filter(None, names)))

    def write(self, apps: Apps) -> Call:
        return Call(self.tool, tuple(resolve(value, apps) for value in self.args))

    def twin(self) -> "Subgoal":
        """The same job, done with the other tool of its family."""
        tool, (first, *rest) = TWINS[self.tool], self.args
        if tool in _REACHES and isinstance(first, Lookup):
            first = Lookup(_REACHES[tool], first.of)
        return replace(self, tool=tool, args=(first, *rest))

    def _values(self) -> Iterator[Value]:
        for value in self.args:
            chain = [value]
            while isinstance(chain[0], Lookup):
                chain.insert(0, chain[0].of)
            yield from chain


def resolve(value: Value, apps: Apps) -> str | int:
    if isinstance(value, Lookup):
        return apps.tools[value.tool](resolve(value.of, apps))
    return value.word if isinstance(value, Fact) else value


class Dealer:
    """Draws jobs. It names no person, event, item or file twice."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self._people, self._events, self._items, self._files, self._facts = (
            rng.sample(names, len(names))
            for names in (PEOPLE, EVENTS, ITEMS, FILES, ["password", "motto", "signal", "nickname"])
        )

    def job(self, slot: int, tool: str, *, facts: bool = False) -> Subgoal:
        """With `facts`, it may use a word that the goal has to give."""
        rng = self.rng
        args: tuple[Value, ...]
        if tool in _REACHES:
            person = self._person()
            word = rng.choice(WORDS) if isinstance(person, Lookup) else self._word(facts)
            args = Lookup(_REACHES[tool], person), word
        elif tool in ("book", "pencil"):
            args = (
                self._events.pop(),
                rng.choice(DAYS) if rng.random() < 0.3 else Lookup("day", self._events.pop()),
            )
        elif tool in ("order", "reserve"):
            args = Lookup("code", self._items.pop()), rng.randint(2, 9)
        elif tool in ("save", "upload"):
            args = self._files.pop(), self._word(facts)
        else:
            args = (self._events.pop(),)
        return Subgoal(slot, tool, args)

    def amended(self, job: Subgoal) -> Subgoal:
        """The same job with a new last argument, which needs no lookup."""
        kinds: dict[str, Sequence[Value]] = {
            "book": DAYS,
            "order": range(2, 10),
            "mail": WORDS,
            "save": WORDS,
        }
        values = kinds.get(job.tool) or kinds.get(TWINS.get(job.tool, "")) or [self._events.pop()]
        return replace(job, args=(*job.args[:-1], self.rng.choice([v for v in values if v != job.args[-1]])))

    def question(self) -> Subgoal:
        """One that takes two to four lookups."""
        value, relations = self._person(), ["manager", "partner"]
        between = self.rng.choices(relations, k=self.rng.randint(not isinstance(value, Lookup), 2))
        for tool in [*between, self.rng.choice(["address", "phone", "inbox", *relations])]:
            value = Lookup(tool, value)
        return Subgoal(0, "", (value,))

    def _person(self) -> Value:
        ways: Sequence[tuple[str, list[str]]] = [
            ("host", self._events),
            ("seller", self._items),
            ("owner", self._files),
        ]
        tool, names = self.rng.choice(ways)
        return Lookup(tool, names.pop()) if self.rng.random() < 0.6 else self._people.pop()

    def _word(self, facts: bool) -> Value:
        kind, word = self.rng.choice(["plain", "read", "inbox", *["fact"] * facts]), self.rng.choice(WORDS)
        if kind == "fact":
            return Fact(self._facts.pop(), word)
        return (
            word if kind == "plain" else Lookup(kind, (self._files if kind == "read" else self._people).pop())
        )
