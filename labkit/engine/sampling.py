"""Turn logits into one sample's next token, and know when the sample is finished."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from labkit.engine.requests import Reply, Request, cut_at_stop, split_reasoning


@dataclass
class Sample:
    """A reply in the making. Its random stream is its own, so its batch cannot change it."""

    request: Request
    prompt: list[int]
    limit: int
    choices: dict[tuple[int, ...], str]
    end_tokens: frozenset[int]
    decode: Callable[[list[int]], str]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    reply: Reply | None = None

    def __post_init__(self) -> None:
        self.random = random.Random(self.request.stream)

    def allowed(self) -> list[int]:
        """The tokens that continue a choice. An end token takes a choice that begins a longer one."""
        depth = len(self.tokens)
        alive = [choice for choice in self.choices if list(choice[:depth]) == self.tokens]
        return sorted({t for c in alive for t in (c[depth : depth + 1] or self.end_tokens)})

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(round(logprob, 5))
        ended = token in self.end_tokens
        written = self.tokens[:-1] if ended else self.tokens
        if self.choices:
            if tuple(written) in self.choices and (ended or self.end_tokens.issuperset(self.allowed())):
                self._finish("", self.choices[tuple(written)], complete=True)
        elif ended or len(self.tokens) == self.limit or self._stop_in_tail():
            thought, answer = split_reasoning(self.decode(written))
            text = cut_at_stop(answer, self.request.stop)
            if ended or text != answer or len(self.tokens) == self.limit:
                self._finish(thought, text, complete=ended or text != answer)

    def _stop_in_tail(self) -> bool:
        stop = self.request.stop
        if not stop:
            return False
        tail = self.decode(self.tokens[-max(len(mark.encode()) for mark in stop) - 1 :])
        return any(mark in tail for mark in stop)

    def _finish(self, thought: str, text: str, *, complete: bool) -> None:
        counts = len(self.prompt), len(self.tokens)
        self.reply = Reply(
            text, thought, "ok" if complete else "truncated", *counts, self.tokens, self.logprobs
        )


def advance(samples: Sequence[Sample], logits_bv: torch.Tensor) -> None:
    """Give each sample its next token, by inverting the cumulative distribution at its own draw."""
    logprobs_bv = logits_bv.float().log_softmax(-1).cpu()
    for sample, logprobs_v in zip(samples, logprobs_bv, strict=True):
        allowed = sample.allowed() if sample.choices else None
        scores = logprobs_v[allowed] if allowed else logprobs_v
        if temperature := sample.request.temperature:
            cumulative = ((scores - scores.max()) / temperature).exp().cumsum(0, dtype=torch.float64)
            index = int(torch.searchsorted(cumulative, sample.random.random() * cumulative[-1], right=True))
        else:
            index = int(scores.argmax())
        token = allowed[index] if allowed else index
        sample.append(token, float(logprobs_v[token]))
