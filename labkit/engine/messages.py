"""Chat messages, tool schemas and tool calls, in the form that transformers' chat templates take."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

Message = dict[str, Any]
Prompt = str | Sequence[Mapping[str, Any]]
Tool = Callable[..., Any] | Mapping[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """A call that a model asks for. `extra_content` is a signature that Gemini needs back unchanged."""

    id: str
    name: str
    arguments: dict[str, Any]
    extra_content: Any = field(default=None, repr=False)

    def result(self, value: object) -> Message:
        """The message that tells the model what the call returned."""
        return _as_message({"role": "tool", "tool_call_id": self.id, "name": self.name, "content": value})


def as_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, Sequence) and prompt and all(map(_is_message, prompt)):
        return [_as_message(message) for message in prompt]
    raise TypeError(
        f"A prompt is a string or a list of {{'role': ..., 'content': ...}} messages, not {prompt!r:.80}. "
        "Pass one conversation as [messages]."
    )


def read_tool_call(call: ToolCall | Mapping[str, Any], default_id: str = "") -> ToolCall:
    """From OpenAI's nested form or a flat mapping, with arguments as a mapping or as JSON."""
    if isinstance(call, ToolCall):
        return call
    function = call.get("function") or call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(function.get("name"), str) or not isinstance(arguments, Mapping):
        raise ValueError(f"A tool call needs a name and a mapping of arguments, not {call!r:.200}.")
    return ToolCall(
        call.get("id") or default_id, function["name"], dict(arguments), call.get("extra_content")
    )


def tool_schema(tool: Tool) -> dict[str, Any]:
    """A function's JSON schema, from its signature and docstring. A mapping is a schema already."""
    if isinstance(tool, Mapping):
        described = dict(tool.get("function") or tool)
        if "name" not in described:
            raise ValueError(f"A tool's schema needs a name, and has only {', '.join(described)}.")
        return {"type": "function", "function": described}
    function = tool.func if isinstance(tool, partial) else tool
    name = getattr(function, "__name__", "")
    if not inspect.isroutine(function) or not name.isidentifier():
        raise TypeError(f"A tool is a function with a name, or its JSON schema, not {tool!r:.80}.")
    described = {
        "name": name,
        "description": inspect.getdoc(function) or "",
        "parameters": parameters_of(tool),
    }
    return {"type": "function", "function": described}


def parameters_of(tool: Any) -> dict[str, Any]:
    """The JSON schema of a function's arguments."""
    import pydantic

    try:
        schema = pydantic.TypeAdapter(tool).json_schema()
    except pydantic.PydanticUserError as error:
        raise TypeError(f"The arguments of the tool {tool!r} have no JSON schema: {error.message}") from None
    if schema.get("type") != "object":
        raise TypeError(f"The tool {tool!r} must take all its arguments by name.")
    for name in getattr(tool, "keywords", ()):  # what a partial has fixed is not the model's to see or set
        schema["properties"].pop(name, None)
    for argument in schema["properties"].values():
        argument.pop("title", None)
    schema.pop("additionalProperties", None)  # Gemini's schemas have no such keyword
    return schema


def _is_message(value: object) -> bool:
    if not isinstance(value, Mapping) or not isinstance(role := value.get("role"), str):
        return False
    content = value.get("content")
    return isinstance(content, str) or role == "tool" or (not content and bool(value.get("tool_calls")))


def _as_message(given: Any) -> Message:
    """One spelling for each message, so that equal conversations have one cache key."""
    message = dict(given)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_nested(read_tool_call(call)) for call in calls]
        message["content"] = message.get("content") or ""
    elif not isinstance(content := message.get("content"), str):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    return message


def _nested(call: ToolCall) -> dict[str, Any]:
    nested = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return nested | ({"extra_content": call.extra_content} if call.extra_content else {})
