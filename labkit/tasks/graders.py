"""Decide whether a reply is right. Every grader is called as `grader(reply, answer)`."""

import ast
import logging
import re
import threading
import unicodedata
from fractions import Fraction

from labkit.engine.cache import Cache
from labkit.tasks.sandbox import run_python

_MARKER = re.compile(r"\banswer\b[\"'*\s]{0,8}(?:is\b:?|:|=)|^####(?=[ \t]*[-$\d.,/]+[ \t]*$)", re.I | re.M)
_DIGITS = r"\d{1,3}(?:(?:,| )\d{3}(?!\d)){1,20}|\d{1,300}"
_NUMBER = re.compile(
    rf"(?:(?<![\w)])-)?(?:(?:{_DIGITS})(?:\.\d{{1,300}})?|(?<!\w)\.\d{{1,300}})"
    r"(?:e[-+]?\d\d?\b)?(?: ?/ ?[1-9]\d{0,300})?"
)
_SYMBOLIC = re.compile(r"\\[a-zA-Z]|[\^√π]|\d ?[+*×] ?\d|\d - \d|\d \d+/\d|\d[abinxyz]\b")
_SPELT = "zero one two three four five six seven eight nine ten eleven twelve"
_WORDS = {word: str(number) for number, word in enumerate(_SPELT.split())}
_TAIL = 4000  # characters at the end of a reply that are searched for an unmarked answer


def final_answer(reply: str) -> str | None:
    """What the reply marks as its answer: the last box, or else what follows the last "answer is"."""
    if boxes := list(re.finditer(r"\\(?:boxed|fbox)\s*\{", reply)):
        depth, start = 1, boxes[-1].end()
        for brace in re.finditer(r"(?<!\\)[{}]", reply[start:]):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return reply[start : start + brace.start()].strip()
    if tagged := re.findall(r"<answer>([^<]*)</answer>", reply):
        return tagged[-1].strip()
    if markers := list(_MARKER.finditer(reply)):
        rest = re.sub(r"^(?:[\s*:]|\\\[|\$\$)+", "", reply[markers[-1].end() :])
        return (
            re.split(r"\n|(?<=\w\w)(?<![SM]t|[DMJ]r)(?<!Mrs)\.\s+(?=[A-Z])|(?<=\d)\.\s", rest, maxsplit=1)[
                0
            ].strip()
            or None
        )
    return None


def grade_math(reply: str, answer: str | float) -> bool:
    """Does the reply's final answer equal `answer`? With none marked, its last number or formula counts."""
    marked = final_answer(reply)
    said = _plain(reply[-_TAIL:] if marked is None else marked[:_TAIL])
    gold = _plain(final_answer(str(answer)) or str(answer))
    if _NUMBER.fullmatch(gold.rstrip("%")):
        if marked is None:
            # Bold type marks an answer too; failing that, the last sentence with a number holds it.
            spans = re.findall(r"\*\*([^*\n]*)\*\*(?!.*=)", reply[-_TAIL:].strip().rpartition("\n")[2])
            said = (
                _last_with_digit(list(map(_plain, spans)))
                or _last_with_digit(re.split(r"\n|\. ", said))
                or said
            )
        said = re.split(r"=|(?<=[\d)]) (?:is|equals|gives) (?=-?\d)", said)[-1]
        if not _SYMBOLIC.search(re.sub(r" \(.*", "", said)):
            return _states_number(said, _value(gold.rstrip("%")), first=marked is not None)
    if not said.strip():
        return False
    if marked is None and re.search(r"\$|\\[(\[]", reply):
        return _verify_anywhere(reply[-_TAIL:], gold)
    return said.replace(" ", "") == gold.replace(" ", "") or _verify_anywhere(f"${_as_latex(said)}$", gold)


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


def extract_code(reply: str) -> str:
    """The last fenced block that defines something, or else the first, or else the whole reply."""
    fenced = re.findall(r"^[ \t]*```[^\n`]*\n(.*?)(?:^[ \t]*```|\Z)", reply, re.DOTALL | re.MULTILINE)
    defining = [block for block in fenced if re.search(r"^(?:def|class) ", block, re.MULTILINE)]
    return defining[-1] if defining else fenced[0] if fenced else reply


def normalise(text: str) -> str:
    """The form in which short answers are compared. Signs, decimal points and the + of C++ are kept."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    folded = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=[^\W\d])[.'’](?=\w)|(?<=\d)\.0+\b(?!\.\d)", "", folded)
    words = re.findall(r"(?:(?<!\w)-(?=\d))?\w+(?:\.\d+)*[+#]*", folded) or folded.split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)


def _plain(text: str) -> str:
    """Strip the markup and currency signs that never change a value."""
    text = re.sub(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"\^\{?\\circ\}?|\\?[$€£]|\*\*(?!\d)|(?<!\d)\*\*|`|(?<!\\)\\[()\[\]!,;]", "", text)
    text = text.replace("{,}", ",").replace("\\%", "%").replace("−", "-").replace("\u202f", " ")
    return text.strip().rstrip(".").strip()


def _last_with_digit(parts: list[str]) -> str:
    return next((part for part in reversed(parts) if re.search(r"\d", part)), "")


def _value(number: str) -> Fraction:
    top, _, bottom = re.sub("[, ]", "", number).partition("/")
    return Fraction(top) / Fraction(bottom or 1)


def _states_number(text: str, gold: Fraction, *, first: bool) -> bool:
    if not re.search(r"\d", text):
        text = re.sub(r"[a-z-]+", lambda word: _WORDS.get(word[0], word[0]), text.lower())
    text = re.sub(r"(?<=\S) \([^()]*\)", "", text)  # an aside, as in "18 (9 eggs at 2 each)"
    values = [_value(number) for number in _NUMBER.findall(text)]
    hedged = (
        re.search(r"\d,? or -?\d" + (r"|\d(?:,| and) -?\d" if first else ""), text) and len(set(values)) > 1
    )
    if not values or hedged:
        return False
    said = values[0 if first else -1]
    return said == gold or (
        gold.denominator > 1 and abs(said - gold) < min(abs(gold) / 10**4, Fraction(1, 10**6))
    )


def _as_latex(text: str) -> str:
    text = re.sub(r"(?<!\\)sqrt\(([^()]*)\)|√\(?(\w+)\)?", lambda m: rf"\sqrt{{{m[1] or m[2]}}}", text)
    return re.sub(r"(?<!\\)\bpi\b|π", r"\\pi ", text).replace("**", "^")


def _verify_anywhere(text: str, gold: str) -> bool:
    """math-verify times out by signal, which only a main thread may do; other threads borrow a process."""
    if threading.current_thread() is threading.main_thread():
        return _verify(text, gold)
    from joblib.externals.loky import get_reusable_executor

    return get_reusable_executor(max_workers=1, timeout=60).submit(_verify, text, gold).result()


def _verify(text: str, gold: str) -> bool:
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return verify(parse(f"${_as_latex(gold)}$"), parse(text))
