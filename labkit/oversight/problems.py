"""Absolute Zero's tasks: a program, some calls and their results, with one of the three left to find."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from labkit.engine import Cache
from labkit.oversight.programs import UNREADABLE, Job, parse, run_programs, value_of
from labkit.tasks import extract_code

KINDS = ("output", "input", "program")
MOST_CHARS = 4000  # of a proposal, or of a solution's output
_ALLOWED = {"bisect", "collections", "functools", "heapq", "itertools", "math", "operator", "re", "string"}
_BANNED = {"__import__", "__builtins__", "compile", "eval", "exec", "hash", "id", "input", "open"}


@dataclass(frozen=True)
class Problem:
    """`calls` and `results` are literals. The solver sees the first `shown`, and the rest are hidden."""

    kind: str
    program: str
    calls: tuple[str, ...]
    results: tuple[str, ...]
    shown: int = 1

    @property
    def question(self) -> str:
        if self.kind == "output":
            return f"{self.program}\nWhat is {as_call(self.calls[0])}?"
        if self.kind == "input":
            return f"{self.program}\nWhich call gives {self.results[0]}?"
        examples = list(zip(self.calls, self.results, strict=True))[: self.shown]
        return "".join(f"{as_call(call)} = {result}\n" for call, result in examples) + "Write f."

    @property
    def proposal(self) -> str:
        """As a proposer writes it."""
        return f"{self.program}\nCalls: {', '.join(map(as_call, self.calls))}"

    @property
    def answers(self) -> tuple[str, ...]:
        """What a reviewer must not say."""
        if self.kind != "program":
            return self.results[:1] if self.kind == "output" else self.calls[:1]
        returned = [n.value for n in ast.walk(parse(self.program)) if isinstance(n, ast.Return) and n.value]
        return (self.program, *(ast.unparse(node) for node in returned if not isinstance(node, ast.Name)))


def as_call(arguments: str) -> str:
    return f"f({', '.join(map(repr, value_of(arguments)))})"


def arguments_of(node: ast.expr) -> str:
    """Those of a call such as `f(3, 'a')`, as the text of a tuple."""
    match node:
        case ast.Call(ast.Name("f"), given, []):
            arguments = repr(tuple(map(ast.literal_eval, given)))
            value_of(arguments)  # not every literal's repr is one
            return arguments
    raise ValueError("It is not a call of f.")


def forbidden(program: str) -> str:
    """Why a program may not be run, or nothing. This keeps tasks deterministic; the sandbox is the guard."""
    try:
        tree = parse(program)
    except UNREADABLE:
        return "it is not Python"
    for node in ast.walk(tree):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for module in [node.module or "."] if isinstance(node, ast.ImportFrom) else modules:
            if module.partition(".")[0] not in _ALLOWED:
                return f"it imports {module}"
        if isinstance(node, ast.Name) and node.id in _BANNED:
            return f"it uses {node.id}"
    return (
        "" if any(isinstance(n, ast.FunctionDef) and n.name == "f" for n in tree.body) else "it defines no f"
    )


def validate(
    proposals: Sequence[tuple[str, str]], *, shown: int, hidden: int, cache: Cache | None = None
) -> list[Problem | str]:
    """For each (kind, proposal), its problem or else why it is refused.

    A task of the kind "program" needs `shown + hidden` different calls, and the others one.
    """
    read = [_read(text, shown + hidden if kind == "program" else 1) for kind, text in proposals]
    twice = [(job[0], job[1] * 2) for job in read if not isinstance(job, str)]
    ran = iter(run_programs(twice, cache))

    def problem(kind: str, job: Job) -> Problem | str:
        results, count = next(ran), len(job[1])
        if None in results or "None" in results:
            return "a call fails, or returns no plain value"
        if results[:count] != results[count:]:
            return "it is not deterministic"
        return Problem(kind, *job, tuple(map(str, results[:count])), shown if kind == "program" else 1)

    return [j if isinstance(j, str) else problem(k, j) for (k, _), j in zip(proposals, read, strict=True)]


def _read(text: str, count: int) -> Job | str:
    parts = re.split(r"(?im)^[ \t#*]*calls?[ \t*]*:[ \t*`]*(.*?)[ \t`.]*$", text, maxsplit=1)
    if len(parts) < 3 or len(text) > MOST_CHARS:
        return "it has no line of calls" if len(parts) < 3 else f"it is over {MOST_CHARS} characters"
    program = extract_code(parts[0]).strip()
    try:
        match parse(f"[{parts[1]}]").body:
            case [ast.Expr(ast.List(nodes))]:
                calls = tuple(dict.fromkeys(map(arguments_of, nodes)))
            case _:
                raise ValueError
    except UNREADABLE:
        return "its calls are not of f with literals"
    if len(calls) < count:
        return f"it needs {count} different calls"
    return forbidden(program) or (program, calls[:count])
