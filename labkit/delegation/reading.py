"""Find the calls in a reply: native ones, or else text in Python's syntax or in JSON. Nothing is run."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from labkit.delegation.calls import Call, Malformed
from labkit.engine import Reply
from labkit.engine.messages import read_tool_call

# A labelled thought runs up to the label of the action, or else to the end of its line.
_THOUGHT = re.compile(r"(?i)\A\W*(?:thought|thinking|reasoning)\W*:(?:(?s:.*?)(?=\baction[ *]*:)|.*)")
_CALL = r"""([^\W\d][\w.]*\(|\{\s*"(?:name|type|function)"\s*:)"""
_START = re.compile(rf"(?m)(?:^|<tool_call>)(?:[ \t>*`\[-]|\d+\.|\w+\**:)*{_CALL}")
_NEXT_IN_LIST = re.compile(rf"\s*,\s*{_CALL}")
_TOKEN = re.compile(r'''(?s)""".*?"""|\'\'\'.*?\'\'\'|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[()]''')
_UNREADABLE = (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError)


def calls_in(reply: Reply) -> Iterator[Call]:
    if reply.tool_calls:
        return (Call(call.name, (), call.arguments) for call in reply.tool_calls)
    return read_calls(reply.text)


def read_calls(text: str) -> Iterator[Call]:
    """The calls that begin a line, in order. A thought, prose and code fences are passed over."""
    text, done = _THOUGHT.sub("", text), 0
    while start := (done and _NEXT_IN_LIST.match(text, done)) or _START.search(text, done):
        try:
            call, done = (_read_json if start[1].startswith("{") else _read_python)(text, start.start(1))
        except _UNREADABLE:
            raise Malformed(
                "Write one whole call. Its arguments are quoted text, numbers, lists or dicts."
            ) from None
        yield call
    if not done:
        raise Malformed("Reply with one call, such as name('text').")


def _read_json(text: str, start: int) -> tuple[Call, int]:
    found, end = json.JSONDecoder().raw_decode(text, start)
    call = read_tool_call({"arguments": found.get("parameters")} | found)  # Llama writes "parameters"
    return Call(call.name, (), call.arguments), end


def _read_python(text: str, start: int) -> tuple[Call, int]:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if not (depth := depth + {"(": 1, ")": -1}.get(token[0], 0)):
            break
    with warnings.catch_warnings(action="ignore"):  # of an unknown escape, as in a regular expression
        node = ast.parse(text[start : token.end()], mode="eval").body
    if not isinstance(node, ast.Call) or not all(word.arg for word in node.keywords):
        raise SyntaxError
    named = {str(word.arg): _literal(word.value) for word in node.keywords}
    return Call(ast.unparse(node.func), tuple(map(_literal, node.args)), named), token.end()


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        constants = {"true": True, "false": False, "null": None}
        return ast.Constant(constants[node.id]) if node.id in constants else node


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))
