"""Advance many multi-turn episodes together, so that their calls share batches.

An episode is a generator. It yields a `Call`, is sent that call's replies, and returns its result:

    def chat(question):
        [draft] = yield Call(engine, question, max_tokens=32)
        [final] = yield Call(engine, f"Shorten: {draft.text}", max_tokens=8)
        return final.text
"""

from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from labkit.engine.core import Engine
from labkit.engine.requests import Prompt, Reply, make_requests


class Call:
    """One prompt for one engine, with the keyword arguments of `Engine.generate`.

    Calls to one engine share a batch even where their settings differ.
    """

    def __init__(self, engine: Engine, prompt: Prompt, **settings: Any) -> None:
        self.engine, self.prompt, self.settings = engine, prompt, settings


Result = TypeVar("Result")
Episode = Generator[Call, list[Reply], Result]


def run_episodes(episodes: Iterable[Episode[Result]]) -> list[Result]:
    """The result of each episode, in order."""
    running = list(episodes)
    results: dict[int, Result] = {}
    inbox: dict[int, Any] = dict.fromkeys(range(len(running)))
    while inbox:
        groups: dict[Engine, dict[int, Call]] = defaultdict(dict)
        for index, replies in inbox.items():
            try:
                call = running[index].send(replies)
            except StopIteration as end:
                results[index] = end.value
            else:
                groups[call.engine][index] = call
        inbox = {}
        for engine, calls in groups.items():
            answers = engine.complete([make_requests(c.prompt, **c.settings) for c in calls.values()])
            inbox.update(zip(calls, answers, strict=True))
    return [results[index] for index in range(len(running))]
