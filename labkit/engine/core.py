"""The one interface to every model: look in the cache, check the budget, and batch the rest."""

import hashlib
import logging
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from tqdm.auto import tqdm

from labkit.engine.budget import Budget
from labkit.engine.cache import Cache
from labkit.engine.requests import Backend, Prompt, Reply, Request, as_messages, check_size, digest, failure
from labkit.paths import StrPath

log = logging.getLogger("labkit")


class Engine:
    """A model, in this process or behind an OpenAI-compatible endpoint. It loads on the first cache miss.

    `cache` is a folder, a `Cache`, or `False`. `prices` are dollars per million (input, output) tokens.
    `options` go to the chat template in process, and into the request body for an endpoint.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        backend: str | None = None,
        base_url: str | None = None,
        cache: StrPath | Cache | bool = True,
        device: str | None = None,
        memory_share: float = 0.9,
        api_key_env: str | None = None,
        prices: Sequence[float] = (0.0, 0.0),
        options: Mapping[str, Any] | None = None,
        concurrency: int = 8,
        retries: int = 5,
        timeout: float = 600.0,
        role: str | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.model = str(model)
        self.backend = backend or ("endpoint" if base_url else "transformers")
        if self.backend not in ("transformers", "endpoint"):
            raise ValueError(f"backend must be 'transformers' or 'endpoint', not {backend!r}.")
        if (self.backend == "endpoint") != bool(base_url):
            raise ValueError("The endpoint back end needs a base_url, and no other back end takes one.")
        if base_url:
            check_url(base_url)
        if len(prices) != 2 or min(prices) < 0:
            raise ValueError(f"prices are dollars per million (input, output) tokens, not {prices!r}.")
        if not 0 < memory_share <= 1 or concurrency < 1:
            raise ValueError("memory_share must be above 0 and at most 1, and concurrency at least 1.")
        self.prices = tuple(prices)
        self.options = dict(options or {})
        self.role = role or self.model
        self.budget = budget or Budget()
        if "dollars" in self.budget.caps and base_url and not any(self.prices):
            raise ValueError(f"A cap on dollars needs the prices of {self.model}.")
        if isinstance(cache, Cache):
            self.cache: Cache | None = cache
        else:
            self.cache = None if cache is False else Cache(None if cache is True else cache)
        self._settings: dict[str, Any] = (
            {"base_url": base_url, "api_key_env": api_key_env, "concurrency": concurrency}
            | {"retries": retries, "timeout": timeout}
            if base_url
            else {"device": device, "memory_share": memory_share}
        )
        self._weights = self.model if base_url else _identify(self.model)
        self._expects_recordings = isinstance(cache, Cache) and cache.mode == "replay"
        self._loaded: Backend | None = None

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        n: int = 1,
        temperature: float = 0.0,
        max_tokens: int = 256,
        seed: int = 0,
        choices: Sequence[str] | None = None,
        stop: str | Sequence[str] = (),
    ) -> list[list[Reply]]:
        """For each prompt, `n` replies. With `choices`, a reply's text is one of them."""
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts. Pass one prompt as [prompt].")
        if n < 1 or max_tokens < 1 or not 0 <= temperature < math.inf:
            raise ValueError("n and max_tokens must be at least 1, and temperature 0 or more.")
        if choices is not None and (isinstance(choices, str) or not choices or not all(choices)):
            raise ValueError("choices must be a list of one or more non-empty strings.")
        stops = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
        offered = tuple(dict.fromkeys(choices or ()))
        numbers = float(temperature), operator.index(max_tokens), operator.index(seed)
        requests = [
            Request(messages, *numbers, sample, stops, offered)
            for messages in map(as_messages, prompts)
            for sample in range(n)
        ]
        replies = self._complete(requests)
        return [replies[start : start + n] for start in range(0, len(replies), n)]

    def close(self) -> None:
        """Let go of the model. It loads again if it is needed."""
        if self._loaded:
            self._loaded.close()
            self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Engine({self.model!r}, backend={self.backend!r})"

    def _complete(self, requests: Sequence[Request]) -> list[Reply]:
        keys = [digest(self._weights, self.options, *request.identity) for request in requests]
        stored = self.cache.get(keys) if self.cache else {}
        done = {key: self._priced(Reply(**entry, cached=True)) for key, entry in stored.items()}
        missing = {}
        for key, request in zip(keys, requests, strict=True):
            try:
                if key not in done:
                    check_size("".join(message["content"] for message in request.messages), "The prompt")
                    missing[key] = request
            except ValueError as error:
                done[key] = failure(str(error))
        if missing:
            done |= self._run_live(missing)
        replies = [done[key] for key in keys]
        self.budget.charge(self.role, replies, spent=False)
        if errors := [reply.error for reply in replies if reply.status == "error"]:
            log.warning("%d of %d requests to %s failed: %s", len(errors), len(keys), self.model, errors[0])
        return replies

    def _run_live(self, missing: dict[str, Request]) -> dict[str, Reply]:
        if self.cache:
            key, first = next(iter(missing.items()))
            asked = f"request {key} to {self.model}, which ends {first.messages[-1]['content'][-200:]!r}"
            self.cache.allow_live(asked)
            if self._expects_recordings and not self._loaded:
                log.warning("Not recorded or cached, so %s runs live, from %s", self.role, asked)
        backend = self._load()
        # Sorting puts prompts with a shared prefix, and the samples of one prompt, in the same batch.
        queue = sorted(missing, key=lambda key: [message["content"] for message in missing[key].messages])
        done: dict[str, Reply] = {}
        with tqdm(total=len(queue), desc=self.role, unit="reply", delay=3, leave=False) as progress:
            while keys := queue[len(done) : len(done) + backend.batch_size]:
                if self.budget.caps:
                    keys = keys[: self.budget.affordable(self._worst_case(missing[key]) for key in keys)]
                batch = dict(zip(keys, backend.complete([missing[key] for key in keys]), strict=True))
                if self.cache:
                    self.cache.put({key: _entry(r) for key, r in batch.items() if r.status != "error"})
                done |= {key: self._priced(reply) for key, reply in batch.items()}
                self.budget.charge(self.role, (done[key] for key in keys), spent=True)
                progress.update(len(keys))
        return done

    def _load(self) -> Backend:
        if self._loaded is None:
            if self.backend == "endpoint":
                from labkit.engine.endpoint import EndpointBackend

                self._loaded = EndpointBackend(self.model, self.options, **self._settings)
            else:
                from labkit.engine.local import LocalBackend

                self._loaded = LocalBackend(self.model, self._weights, self.options, **self._settings)
        return self._loaded

    def _worst_case(self, request: Request) -> tuple[int, float]:
        input_tokens = self._load().count_input(request)
        return input_tokens + request.max_tokens, self._cost(input_tokens, request.max_tokens)

    def _cost(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.prices[0] + output_tokens * self.prices[1]) / 1e6

    def _priced(self, reply: Reply) -> Reply:
        return replace(reply, cost=self._cost(reply.input_tokens, reply.output_tokens))


def check_url(base_url: str) -> None:
    """The message leaves the URL out, because it may hold a secret."""
    url = urlsplit(base_url)
    if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query:
        raise ValueError(
            "base_url must look like http://127.0.0.1:8000/v1, with no password or query. "
            "Put a key in an environment variable and name that in api_key_env."
        )


def _entry(reply: Reply) -> dict[str, Any]:
    return {name: value for name, value in vars(reply).items() if name not in ("error", "cost", "cached")}


def _identify(model: str) -> str:
    """A hub model is known by its name. A folder is known by its contents, which training may change."""
    if not Path(model).is_dir():
        return model
    hashes = []
    for path in sorted(Path(model).iterdir()):
        if path.suffix in (".safetensors", ".bin", ".json", ".jinja"):
            with path.open("rb") as file:
                hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(hashes)
