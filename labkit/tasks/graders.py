"""Graders for short answers, Python values and code. Every grader is called as `grader(reply, answer)`."""

import ast

from labkit.engine.cache import Cache
from labkit.tasks.answers import extract_code, final_answer, normalise
from labkit.tasks.sandbox import run_python


def grade_short(reply: str, answer: str | float) -> bool:
    """The whole final answer must match, apart from case, articles and punctuation."""
    said = normalise(final_answer(reply) or reply)
    return bool(said) and said == normalise(str(answer))


def grade_literal(reply: str, answer: str) -> bool:
    """Python values are equal as values: quotes and spacing aside, but with case and brackets."""
    said = (final_answer(reply) or reply).strip().strip("`")
    try:
        return ast.literal_eval(said) == ast.literal_eval(answer)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return answer in (said, repr(said))


def grade_code(reply: str, tests: str, *, setup: str = "", cache: Cache | None = None) -> bool:
    """Does the reply's code, run after `setup`, pass `tests` in the sandbox?"""
    return run_python(f"{setup}\n{extract_code(reply)}", tests, cache=cache).passed
