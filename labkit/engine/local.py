"""A transformers model in this process, on CPU, CUDA or MPS.

Sampling is labkit's own, so a model's stored generation settings have no say, apart from its end tokens.
"""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import transformers
from jinja2 import TemplateError

from labkit.engine.packed import ATTENTION, PackedDecoder, bytes_per_token, can_pack, shared_length
from labkit.engine.padded import PaddedDecoder
from labkit.engine.requests import Reply, Request, failure
from labkit.engine.sampling import Sample, advance

# Memory for stored prefixes, and as much again for the batch being decoded.
_CPU_BYTES = 600_000_000
_CPU_TOKENS = 4096


@dataclass
class _Loaded:
    tokenizer: Any
    decoder: PackedDecoder | PaddedDecoder
    capacity: int  # tokens whose keys and values fit in memory


# Running a notebook cell again finds the model that is already in memory.
_in_memory: WeakValueDictionary[tuple[str, str], _Loaded] = WeakValueDictionary()


class LocalBackend:
    def __init__(
        self, model: str, identity: str, options: dict[str, Any], *, device: str | None, memory_share: float
    ) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = device or (accelerator.type if accelerator else "cpu")
        self._loaded = _in_memory.get((identity, device)) or _load(model, device, memory_share)
        _in_memory[identity, device] = self._loaded
        self.batch_size = 128 if device == "cpu" else 512
        # Accept a server's spelling too, so that one setting turns thinking off on every back end.
        self._options = {**options, **options.get("chat_template_kwargs", {})}
        network, tokenizer = self._loaded.decoder.model, self._loaded.tokenizer
        self._context = getattr(network.config.get_text_config(), "max_position_embeddings", 10**9)
        stored = network.generation_config.eos_token_id
        ends = [*(stored if isinstance(stored, list) else [stored]), tokenizer.eos_token_id]
        self._end_tokens = frozenset(token for token in ends if token is not None)
        self._encode = lru_cache(maxsize=256)(
            partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        )

    def count_input(self, request: Request) -> int:
        sample = self._prepare(request)
        return len(sample.prompt) if isinstance(sample, Sample) else 0

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        prepared = [self._prepare(request) for request in requests]
        with torch.inference_mode():
            for batch in self._fit_in_memory([item for item in prepared if isinstance(item, Sample)]):
                self._decode(batch)
        return [item.reply or failure("No reply.") if isinstance(item, Sample) else item for item in prepared]

    def close(self) -> None:
        del self._loaded
        gc.collect()
        torch.cuda.empty_cache()

    def _prepare(self, request: Request) -> Sample | Reply:
        tokenizer = self._loaded.tokenizer
        try:
            prompt = self._encode(text := self._render(request))
        except (TemplateError, TypeError, ValueError) as error:
            return failure(f"The chat template or tokenizer refused the prompt: {error}")
        choices = {tuple(self._encode(choice)): choice for choice in request.choices}
        room = self._context - len(prompt)
        limit = max(map(len, choices)) + 1 if choices else min(request.max_tokens, room)
        if not prompt or not 0 < limit <= room:
            return failure(f"The prompt has {len(prompt)} tokens; the model's context holds {self._context}.")
        # Special tokens stay in the text only where they mark reasoning.
        decode = partial(tokenizer.decode, skip_special_tokens="</think>" not in tokenizer.all_special_tokens)
        opening = "<think>" if text.rstrip().endswith("<think>") else ""
        return Sample(request, prompt, limit, choices, self._end_tokens, lambda ids: opening + decode(ids))

    def _render(self, request: Request) -> str:
        tokenizer = self._loaded.tokenizer
        if not tokenizer.chat_template:  # a base model continues plain text
            return "\n\n".join(message["content"] for message in request.messages)
        return tokenizer.apply_chat_template(
            request.messages, tokenize=False, add_generation_prompt=True, **self._options
        )

    def _fit_in_memory(self, samples: list[Sample]) -> Iterator[list[Sample]]:
        packed = isinstance(self._loaded.decoder, PackedDecoder)
        batch: list[Sample] = []
        shared: Sequence[int] = []
        longest = 0
        for sample in samples:
            size = len(sample.prompt) + sample.limit
            shared = shared[: shared_length(shared, sample.prompt)] if packed else []
            if batch and (len(batch) + 1) * (max(longest, size) - len(shared)) > self._loaded.capacity:
                yield batch
                batch = []
            if not batch:
                shared, longest = sample.prompt, 0
            batch.append(sample)
            longest = max(longest, size)
        if batch:
            yield batch

    def _decode(self, running: list[Sample]) -> None:
        decoder = self._loaded.decoder
        logits_bv = decoder.start([s.prompt for s in running], max(s.limit for s in running))
        while True:
            advance(running, logits_bv)
            rows = [row for row, sample in enumerate(running) if sample.reply is None]
            if not rows:
                return decoder.finish()
            running = [running[row] for row in rows]
            logits_bv = decoder.step(rows, [sample.tokens[-1] for sample in running])


class _WeightFirstLinear(torch.nn.Linear):
    """The same product with its operands swapped, which CPU BLAS does faster for a few rows."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous()
        return (output if self.bias is None else output + self.bias).view(*input.shape[:-1], -1)


def _load(name: str, device: str, memory_share: float) -> _Loaded:
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    packed = can_pack(config) and device != "auto"  # "auto" spreads the layers over several devices
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        dtype=torch.float32 if device in ("cpu", "mps") else "auto",
        device_map=device,
        attn_implementation=ATTENTION if packed else None,
    ).eval()
    if model.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(model.device)
        spare = min(free, memory_share * total - model.get_memory_footprint())
        capacity = max(1024, min(int(spare / 4) // bytes_per_token(model), 65536))
    else:
        capacity = min(_CPU_BYTES // bytes_per_token(model), _CPU_TOKENS)
    if device == "cpu":
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = _WeightFirstLinear
    decoder = PackedDecoder(model, capacity) if packed else PaddedDecoder(model)
    return _Loaded(transformers.AutoTokenizer.from_pretrained(name), decoder, capacity)
