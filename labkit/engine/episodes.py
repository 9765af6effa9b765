"""Advance many multi-turn episodes together, so that their calls share batches.

An episode is a generator. It yields a `Call`, is sent that call's replies, and returns its result:

    def chat(question):
        [draft] = yield Call(engine, question, max_tokens=32)
        [final] = yield Call(engine, f"Shorten: {draft.text}", max_tokens=8)
        return final.text

Code that calls `Engine.generate` in the ordinary way gets the same batching from `together`.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from labkit.engine.core import Engine, pooled
from labkit.engine.requests import Prompt, Reply, Request, make_requests

_SHORT = 128  # tokens


class Call:
    """One prompt for one engine, with the keyword arguments of `Engine.generate`.

    Calls to one engine share a batch even where their settings differ.
    """

    def __init__(self, engine: Engine, prompt: Prompt, **settings: Any) -> None:
        self.engine, self.prompt, self.settings = engine, prompt, settings

    def requests(self) -> Sequence[Request]:
        return make_requests(self.prompt, **self.settings)


class _Made(Call):
    """Requests that a job has made already."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self.engine, self._requests = engine, requests

    def requests(self) -> Sequence[Request]:
        return self._requests


Result = TypeVar("Result")
Episode = Generator[Call, list[Reply], Result]


def run_episodes(episodes: Iterable[Episode[Result]]) -> list[Result]:
    """The result of each episode, in order."""
    running = list(episodes)
    results: dict[int, Result] = {}
    waiting: dict[int, tuple[Engine, Sequence[Request]]] = {}
    inbox: dict[int, Any] = dict.fromkeys(range(len(running)))
    while inbox:
        for index, replies in inbox.items():
            try:
                call = running[index].send(replies)
            except StopIteration as end:
                results[index] = end.value
            else:
                waiting[index] = call.engine, call.requests()
        groups: dict[Engine, dict[int, Sequence[Request]]] = defaultdict(dict)
        for index in _due({index: asked for index, (_, asked) in waiting.items()}):
            engine, asked = waiting.pop(index)
            groups[engine][index] = asked
        inbox = {}
        for engine, calls in groups.items():
            inbox.update(zip(calls, engine.complete(list(calls.values())), strict=True))
    return [results[index] for index in range(len(running))]


def _due(waiting: Mapping[int, Sequence[Request]]) -> list[int]:
    """A batch lasts as long as its longest reply, so long calls wait until they can go together."""
    lengths = {
        index: max((request.max_tokens for request in asked if not request.choices), default=0)
        for index, asked in waiting.items()
    }
    longest = max(_SHORT, 2 * min(lengths.values(), default=0))
    return [index for index, length in lengths.items() if length <= longest]


def together(jobs: Iterable[Callable[[], Result]]) -> list[Result]:
    """The result of each function, in order. Whenever one asks an engine, it waits for the others to.

    Only one runs at a time, so they need no locks. A job may itself call `together`.
    """
    with ExitStack() as stack:
        return run_episodes([stack.enter_context(closing(_as_episode(job))) for job in jobs])


def _as_episode(job: Callable[[], Result]) -> Episode[Result]:
    caller = getcurrent()

    def start() -> Result:
        pooled.set(lambda engine, requests: caller.switch(_Made(engine, requests)))
        return job()

    running = greenlet(start)
    out = running.switch()
    try:
        while not running.dead:
            out = running.switch((yield out))
    finally:
        if not running.dead:  # another job or the engine failed
            running.throw()
    return out
