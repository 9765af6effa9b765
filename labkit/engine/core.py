"""The one interface to every model: look in the cache, check the budget, and batch the rest."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from tqdm.auto import tqdm

from labkit.engine.budget import Budget
from labkit.engine.cache import Cache
from labkit.engine.requests import Backend, Prompt, Reply, Request, check_size, digest, failure, make_requests
from labkit.engine.source import Source
from labkit.paths import StrPath

if TYPE_CHECKING:
    from labkit.engine.networks import Trainable

BACKENDS = ("transformers", "vllm", "endpoint")
log = logging.getLogger("labkit")
# Set inside a job of `together`, whose requests wait to share a batch with the other jobs'.
pooled: ContextVar[Callable[["Engine", Sequence[Request]], list[Reply]]] = ContextVar("pooled")


class Engine:
    """A model, in this process or behind an OpenAI-compatible endpoint. It loads on the first cache miss.

    `cache` is a folder, a `Cache`, or `False`. `prices` are dollars per million (input, output) tokens.
    `options` go to the chat template in process, and into the request body for an endpoint.
    `adapter` is a LoRA adapter's folder. `vllm_options` go to `vllm.LLM`.
    `bfloat16` runs frozen weights in that type, on a CPU that has instructions for it.
    `int8` rounds a frozen model's matrix products to 8 bits, on the CPU. Its replies are cached apart.
    `working_gb` is the memory for prefixes and batches, on any device but CUDA.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        backend: str | None = None,
        base_url: str | None = None,
        cache: StrPath | Cache | bool = True,
        adapter: StrPath | None = None,
        device: str | None = None,
        memory_share: float = 0.9,
        bfloat16: bool = False,
        int8: bool = False,
        working_gb: float = 1.2,
        vllm_options: Mapping[str, Any] | None = None,
        api_key_env: str | None = None,
        prices: Sequence[float] = (0.0, 0.0),
        options: Mapping[str, Any] | None = None,
        concurrency: int = 8,
        retries: int = 5,
        timeout: float = 600.0,
        role: str | None = None,
        budget: Budget | None = None,
    ) -> None:
        if int8:
            if base_url or adapter or vllm_options or backend == "vllm" or device not in (None, "cpu"):
                raise ValueError("int8 is for a model with no adapter, on the CPU, through transformers.")
            backend, device, bfloat16 = backend or "transformers", "cpu", False
        self.backend = _choose_backend(backend, base_url, device, bool(vllm_options))
        if base_url and adapter:
            raise ValueError(
                "An endpoint loads its own adapters. Pass the adapter's served name as the model."
            )
        if len(prices) != 2 or min(prices) < 0:
            raise ValueError(f"prices are dollars per million (input, output) tokens, not {prices!r}.")
        if not 0 < memory_share <= 1 or concurrency < 1:
            raise ValueError("memory_share must be above 0 and at most 1, and concurrency at least 1.")
        if not 0 < working_gb < math.inf:
            raise ValueError(f"working_gb must be a number above 0, not {working_gb!r}.")
        self.prices = tuple(prices)
        self.source = Source.of(
            model, adapter, options or {}, vllm_options or {}, served=bool(base_url), int8=int8
        )
        self.model, self.options, self.device = self.source.model, self.source.options, device
        self.role = role or self.model
        self.budget = budget or Budget()
        if "dollars" in self.budget.caps and base_url and not any(self.prices):
            raise ValueError(f"A cap on dollars needs the prices of {self.model}.")
        if isinstance(cache, Cache):
            self.cache: Cache | None = cache
        else:
            self.cache = None if cache is False else Cache(None if cache is True else cache)
        self._endpoint: dict[str, Any] = {"base_url": base_url, "api_key_env": api_key_env}
        self._endpoint |= {"concurrency": concurrency, "retries": retries, "timeout": timeout}
        self._memory_share, self._vllm_options = memory_share, dict(vllm_options or {})
        self.bfloat16, self._working_gb = bfloat16, working_gb
        self._insists = bool(backend or vllm_options)
        self._trained: Trainable | None = None
        self._expects_recordings = isinstance(cache, Cache)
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
        numbers: dict[str, Any] = {"n": n, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
        return self.complete([make_requests(p, **numbers, choices=choices, stop=stop) for p in prompts])

    def complete(self, groups: Sequence[Sequence[Request]]) -> list[list[Reply]]:
        """The replies to groups of requests, which may differ in every setting."""
        requests = [request for group in groups for request in group]
        replies = iter(pooled.get(Engine._complete)(self, requests))
        return [list(islice(replies, len(group))) for group in groups]

    def key(self, request: Request) -> str:
        """Where the cache keeps this request's reply."""
        return digest((self._trained or self.source).identity, self.options, *request.identity)

    def with_adapter(self, adapter: StrPath) -> Self:
        """Another engine with these settings, whose model has this LoRA adapter."""
        self.check_trainable()
        engine = copy(self)
        engine.source = Source.of(self.model, adapter, self.options, self._vllm_options, served=False)
        return engine

    def __copy__(self) -> Self:
        """Another engine with these settings, on the model as it is stored. Training one leaves the other."""
        engine = object.__new__(type(self))
        vars(engine).update(vars(self), _trained=None, _loaded=None)
        return engine

    def check_trainable(self) -> None:
        if self.backend == "endpoint":
            raise ValueError(
                f"{self.model} is behind an endpoint, so it cannot be trained. "
                "Leave out base_url to load it in this process."
            )
        if self.source.int8:
            raise ValueError(f"{self.model} is rounded to int8, so it cannot be trained. Leave out int8.")

    def train_from_start(self, *, device: str, lora_rank: int, seed: int) -> "Trainable":
        """Load the model for a trainer. From now on the engine samples from its changing weights."""
        from labkit.engine.networks import Trainable

        self.check_trainable()
        if self.backend == "vllm" and not (lora_rank or self.source.adapter):
            if self._insists:
                raise ValueError(
                    "vLLM takes updates as LoRA adapters. Set a lora_rank, or use 'transformers'."
                )
            self.backend = "transformers"
        self.close()
        self._trained = None  # free an earlier trainer's weights before loading more
        self._trained = Trainable(self.source, device, lora_rank, seed)
        return self._trained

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
        keys, weights = list(map(self.key, requests)), (self._trained or self.source).identity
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
        replies = [replace(done[k], request=r, weights=weights) for k, r in zip(keys, requests, strict=True)]
        self.budget.charge(self.role, replies, spent=False)
        if errors := [reply.error for reply in replies if reply.status == "error"]:
            log.warning("%d of %d requests to %s failed: %s", len(errors), len(keys), self.model, errors[0])
        return replies

    def _run_live(self, missing: dict[str, Request]) -> dict[str, Reply]:
        if self.cache:
            key, first = next(iter(missing.items()))
            asked = f"request {key} to {self.model}, which ends {first.messages[-1]['content'][-200:]!r}"
            first_miss = self._expects_recordings and not self._loaded and not self._trained
            self.cache.allow_live(asked, announce=first_miss)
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
                    self.cache.put({key: r.stored() for key, r in batch.items() if r.status != "error"})
                done |= {key: self._priced(reply) for key, reply in batch.items()}
                self.budget.charge(self.role, (done[key] for key in keys), spent=True)
                progress.update(len(keys))
        return done

    def _load(self) -> Backend:
        if self._loaded is None:
            share = self._memory_share
            if self.backend == "endpoint":
                from labkit.engine.endpoint import EndpointBackend

                self._loaded = EndpointBackend(self.model, self.options, **self._endpoint)
            elif self.backend == "vllm":
                from labkit.engine.vllm_backend import VllmBackend

                self._loaded = VllmBackend(self.source, self._trained, share, self._vllm_options)
            else:
                from labkit.engine.local import LocalBackend

                self._loaded = LocalBackend(
                    self.source, self._trained, share, self.device, self.bfloat16, self._working_gb
                )
        return self._loaded

    def _worst_case(self, request: Request) -> tuple[int, float]:
        input_tokens = self._load().count_input(request)
        return input_tokens + request.max_tokens, self._cost(input_tokens, request.max_tokens)

    def _cost(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.prices[0] + output_tokens * self.prices[1]) / 1e6

    def _priced(self, reply: Reply) -> Reply:
        return replace(reply, cost=self._cost(reply.input_tokens, reply.output_tokens))


def _choose_backend(named: str | None, base_url: str | None, device: str | None, for_vllm: bool) -> str:
    """Unless told otherwise: an endpoint if there is a URL, then vLLM if it is installed and has a GPU."""
    backend = named or ("endpoint" if base_url else "vllm" if for_vllm else "transformers")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}.")
    if (backend == "endpoint") != bool(base_url):
        raise ValueError("The endpoint back end needs a base_url, and no other back end takes one.")
    if for_vllm and backend != "vllm":
        raise ValueError(f"The {backend} back end takes no vllm_options.")
    if base_url:
        check_url(base_url)
    elif backend == "vllm" and device not in (None, "cuda", "cpu"):
        raise ValueError(f"vLLM cannot be put on {device!r}. Choose its GPUs with CUDA_VISIBLE_DEVICES.")
    elif not named and device in (None, "cuda") and find_spec("vllm"):
        import torch

        return "vllm" if torch.cuda.is_available() else backend
    return backend


def check_url(base_url: str) -> None:
    """The message leaves the URL out, because it may hold a secret."""
    url = urlsplit(base_url)
    if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query:
        raise ValueError(
            "base_url must look like http://127.0.0.1:8000/v1, with no password or query. "
            "Put a key in an environment variable and name that in api_key_env."
        )
