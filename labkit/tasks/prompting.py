"""Prompts are text files beside the code that uses them, with a `[role]` line before each message."""

import re
from functools import cache
from importlib.resources import files

from labkit.engine import Message


@cache
def _read(package: str, name: str) -> list[str]:
    text = files(package).joinpath("prompts", f"{name}.txt").read_text("utf-8")
    return re.split(r"^\[(system|user|assistant)\]\n", text, flags=re.MULTILINE)[1:]


def chat(package: str, name: str, question: str, **fields: str) -> list[Message]:
    """The file's messages with their `{fields}` filled in, then the question."""
    parts = _read(package, name)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    opening = [{"role": role, "content": text.strip().format(**fields)} for role, text in pairs]
    return [*opening, {"role": "user", "content": question}]
