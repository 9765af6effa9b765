"""What is asked of a back end, and what comes back."""

import hashlib
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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


def make_requests(
    prompt: Prompt,
    *,
    n: int = 1,
    temperature: float = 0.0,
    max_tokens: int = 256,
    seed: int = 0,
    choices: Sequence[str] | None = None,
    stop: str | Sequence[str] = (),
) -> list[Request]:
    """The group of requests for one prompt."""
    if n < 1 or max_tokens < 1 or not 0 <= temperature < math.inf:
        raise ValueError("n and max_tokens must be at least 1, and temperature 0 or more.")
    if choices is not None and (isinstance(choices, str) or not choices or not all(choices)):
        raise ValueError("choices must be a list of one or more non-empty strings.")
    stops = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
    offered = tuple(dict.fromkeys(choices or ()))
    given = as_messages(prompt), float(temperature), operator.index(max_tokens), operator.index(seed)
    return [Request(*given, sample, stops, offered) for sample in range(n)]


@dataclass(frozen=True)
class Reply:
    """One sample.

    `logprobs` are the model's own, before temperature and any constraint. `token_ids` are all that were
    sampled, an end token or stop string included. `cost` is in dollars, cached or not. `request`
    and `weights` say what was asked and of which weights, for a trainer to check.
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
    request: Request | None = field(default=None, compare=False, repr=False)
    weights: str = field(default="", compare=False, repr=False)

    def stored(self) -> dict[str, object]:
        """The fields that the cache keeps."""
        names = ("text", "reasoning", "status", "input_tokens", "output_tokens", "token_ids", "logprobs")
        return {name: getattr(self, name) for name in names}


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

    @property
    def count_input(self) -> Callable[[Request], int]:
        """Prompt tokens, or a generous estimate."""

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        """One reply for each request. A bad request gets an error; only a broken set-up raises."""

    def close(self) -> None: ...
