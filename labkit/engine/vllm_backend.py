"""vLLM, started by this process and stopped by `close`.

It is given token ids and gives token ids, so prompts, stop strings and choices mean what they do on the
transformers back end. Each sample is one vLLM request with its own seed; the prefix cache shares the prompt.
"""

import itertools
import os
import tempfile
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch

from labkit.engine.networks import Trainable, save_trained, useless_adapter
from labkit.engine.requests import Reply, Request, failure
from labkit.engine.sampling import Sample
from labkit.engine.source import Source
from labkit.engine.tokens import Codec

# A process that has so much as asked whether CUDA exists cannot fork workers that use it.
_ENVIRONMENT = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_HOST_IP": "127.0.0.1"}
_ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
_ENVIRONMENT |= {"VLLM_LOGGING_STREAM": "ext://sys.stderr"}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM accepts


class _Server:
    """Its users are counted, because vLLM keeps references that would stop it from being collected."""

    def __init__(self, key: str, model: str, settings: dict[str, Any]) -> None:
        import vllm

        self.key, self.llm = key, vllm.LLM(model, **settings)
        self.adapter_ids, self.users = itertools.count(1), 0

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            del _running[self.key]
            self.llm.llm_engine.engine_core.shutdown()


# Running a notebook cell again finds the model that is already in memory.
_running: dict[str, _Server] = {}


class VllmBackend:
    batch_size = 2048

    def __init__(
        self, source: Source, trained: Trainable | None, memory_share: float, vllm_options: dict[str, Any]
    ) -> None:
        if not find_spec("vllm"):
            raise ImportError("vLLM is not installed. Run `make gpu`, or install labkit with its vllm extra.")
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        settings = {
            "enable_prefix_caching": True,
            "generation_config": "vllm",  # not the model's stored sampling settings
            "gpu_memory_utilization": memory_share / 2 if trained else memory_share,
        }
        if not torch.cuda.is_available():  # the CPU build dies when it splits the prompt of a seeded request
            settings |= {"dtype": "float32", "enable_chunked_prefill": False}
        if rank := _lora_rank(source, trained):
            settings |= {"enable_lora": True, "max_lora_rank": next(r for r in _LORA_RANKS if r >= rank)}
        settings |= vllm_options
        key = repr((source.base_identity, sorted(settings.items())))
        self._codec = Codec(source)
        self._server = _running[key] = _running.get(key) or _Server(key, source.model, settings)
        self._server.users += 1
        self._release = weakref.finalize(self, self._server.release)
        self._codec.context = self._server.llm.llm_engine.model_config.max_model_len
        self.count_input = self._codec.count_input
        self._trained, self._identity = trained, trained.first_identity if trained else None
        self._lora: Any = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._verified = False
        try:
            if source.adapter:
                self._swap(source.adapter)
        except BaseException:
            self.close()
            raise

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        if self._trained and self._trained.identity != self._identity:
            folder = tempfile.TemporaryDirectory(prefix="labkit-adapter-")
            save_trained(self._trained.network, folder.name, self._codec.tokenizer)
            self._swap(folder.name)
            self._folder, self._identity = folder, self._trained.identity
        prepared = [self._codec.prepare(request) for request in requests]
        running = [item for item in prepared if isinstance(item, Sample)]
        # A choice takes a round for each token. So does a stop string that turns out to be in the reasoning.
        while running := [sample for sample in running if sample.reply is None]:
            prompts = [sample.prompt + sample.tokens for sample in running]
            drawn = self._draw(prompts, [self._settings(sample) for sample in running], self._lora)
            for sample, pairs in zip(running, drawn, strict=True):
                for token, logprob in itertools.takewhile(lambda _: sample.reply is None, pairs):  # noqa: B023
                    sample.append(token, logprob)
                if not pairs:
                    sample.reply = failure("vLLM ended the request without a token.")
        return [item.reply or failure("No reply.") if isinstance(item, Sample) else item for item in prepared]

    def close(self) -> None:
        self._release()

    def _settings(self, sample: Sample) -> dict[str, Any]:
        settings = {"temperature": sample.request.temperature, "seed": sample.random.getrandbits(31)}
        if sample.choices:
            return settings | {"max_tokens": 1, "allowed_token_ids": sample.allowed(sample.tokens)}
        return settings | {
            "max_tokens": sample.limit - len(sample.tokens),
            "stop": list(sample.request.stop),
            "stop_token_ids": sorted(sample.end_tokens),
        }

    def _draw(
        self, prompts: list[list[int]], settings: list[Any], lora: Any
    ) -> list[list[tuple[int, float]]]:
        """For each prompt, its new tokens with their log-probabilities."""
        from vllm import SamplingParams

        results = self._server.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(logprobs=0, ignore_eos=True, **own) for own in settings],
            lora_request=lora,
            use_tqdm=False,
        )
        outputs = [result.outputs[0] for result in results]
        return [
            [(t, step[t].logprob) for t, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs
        ]

    def _swap(self, folder: str) -> None:
        """vLLM keys its prefix cache by the adapter's name, so a name is never used twice."""
        from vllm.lora.request import LoRARequest

        number = next(self._server.adapter_ids)
        lora = LoRARequest(f"adapter-{number}", number, folder)
        if not self._verified:  # vLLM ignores weights whose names it does not find
            probe = [self._codec.encode("1 2")], [{"temperature": 0, "max_tokens": 8}]
            if self._draw(*probe, lora) == self._draw(*probe, None):
                raise useless_adapter(
                    folder,
                    "it is all zeros, or vLLM names its modules otherwise. Try backend='transformers'.",
                )
        if self._lora:
            self._server.llm.llm_engine.remove_lora(self._lora.lora_int_id)
        self._lora, self._verified = lora, True


def _lora_rank(source: Source, trained: Trainable | None) -> int:
    import peft

    if not (trained or source.adapter):
        return 0
    config = (
        trained.network.peft_config["default"] if trained else peft.LoraConfig.from_pretrained(source.adapter)
    )
    return int(max([config.r, *config.rank_pattern.values()]))
