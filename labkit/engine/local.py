"""A transformers model in this process, on CPU, CUDA or MPS.

Sampling is labkit's own, so a model's stored generation settings have no say, apart from its end tokens.
"""

import gc
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch

from labkit.engine.networks import Trainable, default_device, has_bfloat16, is_packed, load_frozen
from labkit.engine.packed import PackedDecoder, bytes_per_token, common_lengths, distinct_tokens
from labkit.engine.padded import PaddedDecoder
from labkit.engine.requests import Reply, Request, failure
from labkit.engine.sampling import Sample, advance
from labkit.engine.source import Source
from labkit.engine.tokens import Codec

_MOST_TOKENS = 131_072


@dataclass
class _Loaded:
    decoder: PackedDecoder | PaddedDecoder
    capacity: int  # tokens whose keys and values fit in memory
    identity: str  # of the weights that computed the stored prefixes


# Running a notebook cell again finds the model that is already in memory.
_in_memory: WeakValueDictionary[tuple[str, str, bool, float], _Loaded] = WeakValueDictionary()


class LocalBackend:
    def __init__(
        self,
        source: Source,
        trained: Trainable | None,
        memory_share: float,
        device: str | None,
        bfloat16: bool,
        working_gb: float,
    ) -> None:
        device = device or default_device()
        self._codec, self._trained = Codec(source), trained
        self.count_input = self._codec.count_input
        if trained:
            self._loaded = _prepare(trained.network, trained.identity, memory_share / 2, working_gb)
        else:
            bfloat16 = bfloat16 and has_bfloat16(device)
            key = source.identity, device, bfloat16, working_gb
            loaded = _in_memory.get(key) or _prepare(
                load_frozen(source, device, bfloat16), source.identity, memory_share, working_gb
            )
            self._loaded = _in_memory[key] = loaded
        small = self._loaded.decoder.model.num_parameters() < 10**7
        self.batch_size = 128 if device == "cpu" and not small else 512

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        if self._trained and self._trained.identity != self._loaded.identity:
            self._loaded.decoder.forget()
            self._loaded.identity = self._trained.identity
        prepared = [self._codec.prepare(request) for request in requests]
        with torch.inference_mode():
            for batch in self._fit_in_memory([item for item in prepared if isinstance(item, Sample)]):
                self._decode(batch)
        return [item.reply or failure("No reply.") if isinstance(item, Sample) else item for item in prepared]

    def close(self) -> None:
        del self._loaded
        gc.collect()
        torch.cuda.empty_cache()

    def _fit_in_memory(self, samples: list[Sample]) -> Iterator[list[Sample]]:
        """Each batch is as many of the next samples as fit, and at least one."""
        while samples:
            sizes = range(2, len(samples) + 1)
            size = len(samples)
            if self._too_large(samples):
                size = 1 + bisect_left(sizes, True, key=lambda n: self._too_large(samples[:n]))
            yield samples[:size]
            samples = samples[size:]

    def _too_large(self, batch: list[Sample]) -> bool:
        prompts = [list(prompt) for prompt in dict.fromkeys(tuple(sample.prompt) for sample in batch)]
        common, held = [0] * len(prompts), 0
        if isinstance(self._loaded.decoder, PackedDecoder):
            common = common_lengths(prompts)
            held = distinct_tokens([prompt[:cut] for prompt, cut in zip(prompts, common, strict=True)])
        widest = max(len(prompt) - cut for prompt, cut in zip(prompts, common, strict=True))
        return held + len(batch) * (widest + max(sample.limit for sample in batch)) > self._loaded.capacity

    def _decode(self, samples: list[Sample]) -> None:
        """Samples share one row of the batch for as long as they have drawn the same tokens."""
        decoder = self._loaded.decoder
        alike = defaultdict(list)
        for sample in samples:
            alike[tuple(sample.prompt), sample.request.temperature, sample.request.choices].append(sample)
        groups = list(alike.values())
        logits_bv = decoder.start([g[0].prompt for g in groups], len(samples), max(s.limit for s in samples))
        while True:
            advance(groups, logits_bv)
            branches = defaultdict(list)
            for row, group in enumerate(groups):
                for sample in group:
                    if sample.reply is None:
                        branches[row, sample.tokens[-1]].append(sample)
            if not branches:
                return decoder.finish()
            order = _fewest_moves(list(branches))
            groups = [branches[branch] for branch in order]
            logits_bv = decoder.step([row for row, _ in order], [token for _, token in order])


def _fewest_moves(branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order (row, token) pairs so that as many as possible stay in their row, which then needs no copying."""
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return [staying.get(row) or next(moving) for row in range(len(branches))]


def _prepare(network: Any, identity: str, memory_share: float, working_gb: float) -> _Loaded:
    network = (
        network.get_base_model() if hasattr(network, "get_base_model") else network
    )  # under peft's wrapper
    room = round(working_gb * 1e9 / 2)  # for stored prefixes, and as much again for the batch being decoded
    if network.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(network.device)
        spare = min(free, memory_share * total - network.get_memory_footprint())
        room = max(int(spare / 4), 1024 * bytes_per_token(network))
    capacity = min(room // bytes_per_token(network), _MOST_TOKENS)
    decoder = PackedDecoder(network, capacity) if is_packed(network) else PaddedDecoder(network)
    return _Loaded(decoder, capacity, identity)
