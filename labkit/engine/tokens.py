"""Turn a request into tokens, in one way for the in-process back ends and the trainer."""

import json
from contextlib import suppress
from functools import lru_cache, partial

import transformers
from jinja2 import TemplateError

from labkit.engine.requests import Message, Reply, Request, failure
from labkit.engine.sampling import Choices, Sample
from labkit.engine.source import Source


class Codec:
    """A model's tokenizer, chat template, end tokens and context length."""

    def __init__(self, source: Source) -> None:
        model, options = source.model, source.options
        self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        # Accept a server's spelling too, so that one setting turns thinking off on every back end.
        self.options = {**options, **options.get("chat_template_kwargs", {})}
        self.options.pop("chat_template_kwargs", None)
        config = transformers.AutoConfig.from_pretrained(model).get_text_config()
        self.context = getattr(config, "max_position_embeddings", 10**9)
        stored = getattr(config, "eos_token_id", None)
        with suppress(OSError):  # the file is optional
            stored = transformers.GenerationConfig.from_pretrained(model).eos_token_id
        ends = [*(stored if isinstance(stored, list) else [stored]), tokenizer.eos_token_id]
        self.end_tokens = frozenset(token for token in ends if token is not None)
        self.encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        # Special tokens stay in the text only where they mark reasoning.
        self._decode = partial(
            tokenizer.decode, skip_special_tokens="</think>" not in tokenizer.all_special_tokens
        )
        self._prompt = lru_cache(maxsize=1024)(self._encode_prompt)
        self._choices = lru_cache(maxsize=2048)(self._encode_choices)

    def render(self, messages: list[Message]) -> str:
        if not self.tokenizer.chat_template:  # a base model continues plain text
            return "\n\n".join(message["content"] for message in messages)
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **self.options
        )

    def prepare(self, request: Request) -> Sample | Reply:
        """A sample that is ready to start, or the error that this request gets."""
        try:
            prompt, opening = self._prompt(json.dumps(request.messages))
            choices = self._choices(request.choices) if request.choices else None
        except (TemplateError, TypeError, ValueError) as error:
            return failure(f"The chat template or tokenizer refused the prompt: {error}")
        room = self.context - len(prompt)
        limit = choices.longest + 1 if choices else min(request.max_tokens, room)
        if not prompt or not 0 < limit <= room:
            return failure(f"The prompt has {len(prompt)} tokens; the model's context holds {self.context}.")
        return Sample(
            request, prompt, limit, choices, self.end_tokens, lambda ids: opening + self._decode(ids)
        )

    def count_input(self, request: Request) -> int:
        sample = self.prepare(request)
        return len(sample.prompt) if isinstance(sample, Sample) else 0

    def _encode_prompt(self, conversation: str) -> tuple[list[int], str]:
        text = self.render(json.loads(conversation))
        return self.encode(text), "<think>" if text.rstrip().endswith("<think>") else ""

    def _encode_choices(self, choices: tuple[str, ...]) -> Choices:
        return Choices({tuple(self.encode(choice)): choice for choice in choices}, self.end_tokens)
