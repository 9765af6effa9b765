"""The text in a logged request or reply, which may be chat messages or a provider's whole response."""

from typing import Any

from labkit.tasks.tables.table import as_text, parse_nested


def query_text(cell: Any) -> str | None:
    """The last thing that the user said. What is no chat stays as it is."""
    value = parse_nested(cell) if isinstance(cell, str) else cell
    if isinstance(value, dict):
        inner = [value[key] for key in ("messages", "contents", "input", "prompt") if value.get(key)]
        if inner:
            return query_text(inner[0])
        value = [value] if value else None
    if not value:
        return None if value is None or isinstance(value, str | list) else as_text(cell)
    if isinstance(value, list):
        messages = [item for item in value if isinstance(item, dict) and "role" in item]
        asked = [message for message in messages if message["role"] in ("user", "human")]
        if messages:
            return next(filter(None, map(_content, reversed(asked or messages))), None)
    return as_text(cell)


def reply_text(cell: Any) -> str | None:
    value = parse_nested(cell) if isinstance(cell, str) else cell
    if value is None or value == {}:
        return None
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1]
    if isinstance(value, dict):
        if isinstance(choices := value.get("choices"), list) and choices and isinstance(choices[0], dict):
            return _content(choices[0].get("message") or {"content": choices[0].get("text")})
        if value.get("object") == "response":  # OpenAI's Responses API
            return reply_text(value.get("output"))
        if "role" in value:
            return _content(value)
    return as_text(cell)


def _content(message: dict[str, Any]) -> str | None:
    content = message.get("content") or message.get("parts")
    if not isinstance(content, list):
        return as_text(content) or None
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    return "\n".join(text for text in texts if isinstance(text, str)) or None
