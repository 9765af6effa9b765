"""All that an agent says is one call in Python's syntax, with literals for arguments. It is never run."""

import ast
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

_START = re.compile(r"(?m)^(?:[ \t>*`-]|\d+\.|\w+:)*([^\W\d][\w.]*\()")
_TOKEN = re.compile(r'''(?s)""".*?"""|\'\'\'.*?\'\'\'|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[()]''')
_LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


class Malformed(ValueError):
    """What an agent wrote cannot be used. The message tells it why."""


@dataclass(frozen=True)
class Call:
    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"{self.name}({', '.join([*map(repr, self.args), *named])})"

    def bind(self, function: Callable[..., Any]) -> "Call":
        """The same call with every argument that can be given by position given so."""
        bound = self._bound(function)
        return Call(self.name, bound.args, bound.kwargs)

    def apply(self, function: Callable[..., Any]) -> Any:
        """The function's result. Arguments are checked against its annotations, and converted to them."""
        bound = self._bound(function)
        for name, value in bound.arguments.items():
            try:
                bound.arguments[name] = _converter(_kind(function, bound.signature.parameters[name]))(value)
            except ValidationError as error:
                raise Malformed(f"{name}: {error.errors()[0]['msg']}.") from None
        return function(*bound.args, **bound.kwargs)

    def matches(self, other: "Call") -> bool:
        """Letter case, outer spaces and the quotes around a number make no difference."""
        return self._loosely() == other._loosely()

    def _bound(self, function: Callable[..., Any]) -> inspect.BoundArguments:
        try:
            return inspect.signature(function).bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise Malformed(f"{error}. Write {signature(self.name, function)}.") from None

    def _loosely(self) -> tuple[str, dict[int | str, str]]:
        values: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return self.name, {key: str(value).strip().casefold() for key, value in values}


def read_calls(text: str) -> Iterator[Call]:
    """The calls that begin a line, in order. Prose and code fences around them are passed over."""
    done = 0
    while start := _START.search(text, done):
        depth = 0
        for token in _TOKEN.finditer(text, start.start(1)):
            if not (depth := depth + {"(": 1, ")": -1}.get(token[0], 0)):
                break
        done = token.end()
        yield _parse(text[start.start(1) : done])
    if not done:
        raise Malformed("Reply with one call, such as name('text').")


def signature(name: str, function: Callable[..., Any], *, explained: bool = False) -> str:
    """If it is `explained`, with its types and the first paragraph of its docstring."""
    if not explained:
        return f"{name}({', '.join(inspect.signature(function).parameters)})"
    purpose = " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
    return f"{name}{inspect.signature(function)}: {purpose}".removesuffix(": ")


def _kind(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """An annotation that was left as text is looked up. One that cannot be takes any value."""
    kind = parameter.annotation
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return Any
    if isinstance(kind, str):
        holder = SimpleNamespace(__annotations__={"it": kind})
        try:
            return get_type_hints(holder, getattr(function, "__globals__", {}))["it"]
        except NameError:
            return Any
    return Any if kind is parameter.empty else kind


@lru_cache(maxsize=256)
def _converter(kind: Any) -> Callable[[Any], Any]:
    # Inside a list, since a model or dataclass refuses a config.
    validate = TypeAdapter(list[kind], config=_LENIENT).validate_python
    return lambda value: validate([value])[0]


def _parse(source: str) -> Call:
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, as in a regular expression
            node = ast.parse(source, mode="eval").body
        if not isinstance(node, ast.Call) or not all(word.arg for word in node.keywords):
            raise SyntaxError
        named = {str(word.arg): _literal(word.value) for word in node.keywords}
        return Call(ast.unparse(node.func), tuple(map(_literal, node.args)), named)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Malformed(
            "Write one whole call. Its arguments are quoted text, numbers, lists or dicts."
        ) from None


def _literal(node: ast.expr) -> Any:
    spelt_as_json = {"true": True, "false": False, "null": None}
    if isinstance(node, ast.Name) and node.id in spelt_as_json:
        return spelt_as_json[node.id]
    return ast.literal_eval(node)
