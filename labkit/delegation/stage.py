"""What an episode's speakers share: the world, the budget, the record, and one way to ask a model.

A model is offered native tools and the text form together, and its first call settles which it gets from
then on. So no server has to be asked what it supports, and one that ignores tools still works.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from labkit.delegation.calls import describe, schema
from labkit.delegation.protocol import Limits, Method
from labkit.delegation.trace import Trace, Turn
from labkit.delegation.world import Tool, World
from labkit.engine import Engine, Message, Reply
from labkit.library import with_skill
from labkit.tasks.prompting import chat, read_prompt, shorten

# A function stands in for a model in demonstrations and tests, or wraps one.
Speaker = Engine | Callable[[list[Message]], str | Reply]
MAX_CHARS = 20_000  # of a tool's result, or a notification


class Over(Exception):
    """The episode's steps are spent, its world has ended, or a model gave no reply."""


@dataclass
class Stage:
    world: World
    method: Method
    limits: Limits = field(default_factory=Limits)
    explained: bool = True
    sampling: Mapping[str, Any] = field(default_factory=dict)
    native: bool = True
    trace: Trace = field(default_factory=Trace)
    calls_natively: dict[int, bool] = field(default_factory=dict)  # by a speaker's id, once it is known

    def spend(self, steps: int) -> None:
        left = self.limits.steps - self.trace.steps
        self.trace.steps += min(steps, left)
        self.world.advance(min(steps, left))


class Voice:
    """One speaker's conversation. It has `heard` so many of the world's notifications."""

    def __init__(
        self, stage: Stage, name: str, speaker: Speaker, role: str, rules: str, heard: int = 0
    ) -> None:
        self.stage, self.name, self.speaker, self.heard = stage, name, speaker, heard
        prompt = f"{role}_explained" if stage.explained else role
        self.messages = chat(__package__, prompt, "", method=stage.method.name, rules=rules)[:-1]
        self._unread: list[str] = []

    def tell(self, *lines: str) -> None:
        self._unread += lines

    def speak(self, calls: Mapping[str, Tool], last: str = "") -> Turn:
        """Its reply to what it has been told, the news, and a `last` line. It is offered these `calls`."""
        stage, trace = self.stage, self.stage.trace
        trace.out_of_steps = trace.steps >= stage.limits.steps
        if trace.out_of_steps or stage.world.ended:
            raise Over
        news = [f"News: {shorten(text, MAX_CHARS)}" for text in stage.world.news(self.heard)]
        told = "\n".join([*self._unread, *news, *filter(None, [last])])
        self.heard, self._unread = self.heard + len(news), []
        history = [*self.messages, self._as_message(told)]
        prompt, reply = self._ask(history, calls)
        if reply.missing:
            trace.error = reply.error
            raise Over
        stage.spend(1)
        # Only its first call is run, and a server wants a result for every call in the history.
        said = reply.text.strip() or "..." * (not reply.tool_calls)
        self.messages = [*history, replace(reply, text=said, tool_calls=reply.tool_calls[:1]).message]
        trace.turns.append(turn := Turn(stage.world.now, self.name, prompt, reply))
        return turn

    def understood(self, turn: Turn) -> None:
        self.stage.calls_natively.setdefault(id(self.speaker), bool(turn.reply.tool_calls))

    def refuse(self, turn: Turn, why: object) -> None:
        turn.result, turn.failed = f"Error: {shorten(str(why), MAX_CHARS)}", True
        self.tell(turn.result)

    def _as_message(self, told: str) -> Message:
        """Some servers refuse a user's message straight after a tool's, so news goes in with the result."""
        if calls := self.messages[-1].get("tool_calls"):
            call = calls[0]
            return {
                "role": "tool",
                "tool_call_id": call["id"],
                "name": call["function"]["name"],
                "content": told,
            }
        return {"role": "user", "content": told}

    def _ask(self, history: list[Message], calls: Mapping[str, Tool]) -> tuple[list[Message], Reply]:
        stage, natively = self.stage, self.stage.calls_natively.get(id(self.speaker))
        may_offer = stage.explained and stage.native and isinstance(self.speaker, Engine)
        try:
            tools = [schema(*call) for call in calls.items()] if may_offer and natively is not False else []
        except TypeError:  # an argument has a type that JSON cannot describe
            tools = []
        prompt = history
        if stage.explained and not (natively and tools):
            listed = [describe(*call) for call in calls.items()]
            prompt = with_skill(
                history, "\n".join([read_prompt(__package__, "text_form.txt").strip(), *listed])
            )
        if isinstance(self.speaker, Engine):
            sampling = {"max_tokens": 2048, **stage.sampling}
            [[reply]] = self.speaker.generate([prompt], tools=tools, tools_optional=True, **sampling)
            return prompt, reply
        said = self.speaker(prompt)
        return prompt, said if isinstance(said, Reply) else Reply(said)
