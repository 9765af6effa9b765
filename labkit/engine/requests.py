"""What is asked of a back end, and what comes back."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

Message = dict[str, str]
Prompt = str | Sequence[Mapping[str, str]]

MAX_TEXT_BYTES = 1_000_000


def digest(*parts: object) -> str:
    """A hash of JSON-like values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def check_size(text: str, what: str) -> None:
    if len(text.encode(errors="replace")) > MAX_TEXT_BYTES:
        raise ValueError(f"{what} is over the limit of 1 MB.")


def as_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, Sequence) and prompt and all(map(_is_message, prompt)):
        return [dict(message) for message in prompt]  # type: ignore[arg-type]
    raise TypeError(
        f"A prompt is a string or a list of {{'role': ..., 'content': ...}} messages, not {prompt!r:.80}. "
        "Pass one conversation as [messages]."
    )


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(k), str) for k in ("role", "content"))


@dataclass(frozen=True)
class Request:
    """One sample of one prompt."""

    messages: list[Message]
    temperature: float
    max_tokens: int
    seed: int
    sample: int
    stop: tuple[str, ...]
    choices: tuple[str, ...]

    @cached_property
    def prompt_id(self) -> str:
        return digest(self.messages)

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides the reply, the model aside. Greedy replies do not depend on the seed."""
        draw = (self.seed, self.sample) if self.temperature else None
        return (self.prompt_id, self.temperature, self.max_tokens, draw, self.stop, self.choices)

    @property
    def stream(self) -> int:
        """The seed of this sample's own random stream."""
        return int(digest(self.prompt_id, self.seed, self.sample), 16) % 2**31


@dataclass(frozen=True)
class Reply:
    """One sample.

    `logprobs` are the model's own, before temperature and any constraint. `token_ids` are all that were
    sampled, an end token or stop string included. `cost` is in dollars, cached or not.
    """

    text: str = ""
    reasoning: str = ""
    status: Literal["ok", "truncated", "error"] = "ok"
    input_tokens: int = 0
    output_tokens: int = 0
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    error: str = ""
    cost: float = 0.0
    cached: bool = False


def failure(reason: str) -> Reply:
    return Reply(status="error", error=reason)


def split_reasoning(text: str) -> tuple[str, str]:
    """Separate (reasoning, answer). A chat template may have written the opening tag itself."""
    if "</think>" not in text and not text.lstrip().startswith("<think>"):
        return "", text
    thought, _, answer = text.partition("</think>")
    return thought.strip().removeprefix("<think>").strip(), answer.lstrip()


def cut_at_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(mark) for mark in stop if mark in text), default=len(text))]


class Backend(Protocol):
    batch_size: int

    def count_input(self, request: Request) -> int:
        """Prompt tokens, or a generous estimate."""

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        """One reply for each request. A bad request gets an error; only a broken set-up raises."""

    def close(self) -> None: ...
