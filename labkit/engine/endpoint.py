"""Any OpenAI-compatible chat endpoint.

Each sample is its own HTTP request with its own seed, because servers may ignore `n`. Threads give the
concurrency, so no event loop is needed. The `openai` client does the retries and honours Retry-After.
"""

import json
import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import openai

from labkit.engine.requests import Reply, Request, cut_at_stop, failure, split_reasoning

log = logging.getLogger("labkit")

# Fields that a server may refuse by name; the request is then sent again without them.
_OPTIONAL = ("generation_config", "response_format", "logprobs", "seed", "stop", "max_tokens")


class EndpointBackend:
    def __init__(
        self,
        model: str,
        options: dict[str, Any],
        *,
        base_url: str,
        api_key_env: str | None,
        concurrency: int,
        retries: int,
        timeout: float,
    ) -> None:
        # OpenAI's key goes to no other host unless its variable is named.
        if api_key_env is None and urlsplit(base_url).hostname == "api.openai.com":
            api_key_env = "OPENAI_API_KEY"
        self._key = os.environ.get(api_key_env, "").strip() if api_key_env else ""
        if api_key_env and not self._key:
            raise ValueError(f"The environment variable that api_key_env names for {model} is not set.")
        self.model, self.options, self.concurrency, self.retries = model, options, concurrency, retries
        self.batch_size = 4 * concurrency
        self._refused: set[str] = set()
        self._is_vllm: bool | None = None
        self._client = openai.OpenAI(
            base_url=base_url, api_key=self._key or "none", max_retries=retries, timeout=timeout
        )

    def count_input(self, request: Request) -> int:
        """A token holds at least one byte; the rest allows for the chat template."""
        return 64 + sum(len(m["content"].encode(errors="replace")) + 8 for m in request.messages)

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        if self._is_vllm is None and any(request.choices for request in requests):
            self._is_vllm = self._served_by_vllm()
        with ThreadPoolExecutor(self.concurrency) as pool:
            replies = list(pool.map(self._complete_one, requests))
        # A server that a whole batch could not reach is down: until it answers, do not wait to retry.
        down = all(reply.error.startswith("APIConnectionError") for reply in replies)
        self._client.max_retries = 0 if down and len(replies) == self.batch_size else self.retries
        return replies

    def close(self) -> None:
        self._client.close()

    def _served_by_vllm(self) -> bool | None:
        """`None` if the server cannot be reached just now."""
        try:
            return any(model.owned_by == "vllm" for model in self._client.models.list().data)
        except openai.APIConnectionError:
            return None
        except (openai.APIError, ValueError, TypeError, AttributeError):
            return False

    def _complete_one(self, request: Request) -> Reply:
        try:
            reply = _read_reply(json.loads(self._hide_key(self._post(request))), request)
        except openai.APIError as error:
            return failure(self._hide_key(f"{type(error).__name__}: {error}")[:500])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return failure(self._hide_key(f"The server's reply is no chat completion ({error!r:.200})"))
        return _match_choice(reply, request.choices) if request.choices else reply

    def _post(self, request: Request) -> str:
        while True:
            body = self._body(request)
            try:
                return self._client.chat.completions.with_raw_response.create(
                    model=self.model,
                    messages=request.messages,  # type: ignore[arg-type]
                    extra_body=body,
                ).text
            except (
                openai.BadRequestError,
                openai.PermissionDeniedError,
                openai.UnprocessableEntityError,
            ) as error:
                refused = _refused_fields(str(error)) & body.keys() - self.options.keys()
                if not refused:
                    raise
                log.info("The server does not take %s.", ", ".join(refused))
                self._refused |= refused

    def _body(self, request: Request) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        body = {"temperature": request.temperature, limit: request.max_tokens}
        body |= {"seed": request.stream, "logprobs": True}
        optional: dict[str, Any] = {}
        if request.stop:
            optional["stop"] = list(request.stop)
        if request.temperature:
            # Without this, `transformers serve` stays greedy at any temperature.
            optional["generation_config"] = json.dumps({"do_sample": True, "top_k": 0, "top_p": 1.0})
        if request.choices:  # room for the longest, and for JSON around it
            body[limit] = max(request.max_tokens, *(len(text.encode()) for text in request.choices)) + 16
        if request.choices and self._is_vllm:
            # Its JSON grammar allows endless white space, in which a model can lose itself.
            optional["structured_outputs"] = {"choice": list(request.choices)}
        elif request.choices:
            choice = {"choice": {"type": "string", "enum": list(request.choices)}}
            schema = {"type": "object", "properties": choice, "required": ["choice"]}
            spec = {"name": "choice", "strict": True, "schema": schema | {"additionalProperties": False}}
            optional["response_format"] = {"type": "json_schema", "json_schema": spec}
        return {name: v for name, v in (body | optional).items() if name not in self._refused} | self.options

    def _hide_key(self, text: str) -> str:
        # Placeholders such as "EMPTY" or "x" are no secrets, and hiding them would garble replies.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _refused_fields(message: str) -> set[str]:
    """An over-long prompt's error may name `max_tokens` too, so look for the words of a refusal."""
    refusal = r"unsupported|not support|unrecogni[sz]ed|unknown|unexpected|not permitted|not allowed"
    named = {field for field in _OPTIONAL if re.search(rf"\b{field}\b", message)}
    return named if re.search(refusal, message, re.IGNORECASE) else set()


def _read_reply(body: dict[str, Any], request: Request) -> Reply:
    if body.get("error"):
        return failure(f"The server reported: {body['error']!s:.500}")
    choice, usage = body["choices"][0], body.get("usage") or {}
    message, finish = choice["message"], choice.get("finish_reason")
    if finish in ("content_filter", "error", "abort") or not (finish or message.get("content")):
        return failure(f"The server ended the reply: {finish}")
    content = message.get("content") or message.get("refusal") or ""
    thought, answer = split_reasoning(content)
    thought = message.get("reasoning") or message.get("reasoning_content") or thought
    text = cut_at_stop(answer, request.stop)
    scored = (choice.get("logprobs") or {}).get("content")
    prompt_size = sum(len(message["content"]) for message in request.messages)
    return Reply(
        text=text,
        reasoning=thought,
        status="truncated" if finish == "length" and text == answer else "ok",
        input_tokens=usage.get("prompt_tokens") or -(-prompt_size // 4),
        output_tokens=usage.get("completion_tokens") or -(-len(thought + answer) // 4),
        logprobs=[token["logprob"] for token in scored] if scored else None,
    )


def _match_choice(reply: Reply, choices: Sequence[str]) -> Reply:
    """Read the choice from JSON or, where the server ignored the schema, from text that opens with one."""
    if reply.status == "error":
        return reply
    if reply.text in choices:
        return replace(reply, status="ok")
    try:
        text = str(json.loads(reply.text)["choice"])
    except (ValueError, LookupError, TypeError):
        text = reply.text.strip()
    opening = text.strip("\"'*`( \n")
    named = [
        c
        for c in choices
        if re.match(rf"{re.escape(c.strip())}(?:[.,:;!)\"'*`\n]|$)", opening, re.IGNORECASE)
    ]
    if text in choices or named:
        return replace(reply, text=text if text in choices else max(named, key=len), status="ok")
    reason = f"The server did not keep to the choices, and wrote {reply.text!r:.100}"
    return replace(reply, text="", status="error", error=reason)
