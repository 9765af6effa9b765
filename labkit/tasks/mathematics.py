"""Grade a mathematical answer. Plain numbers are compared exactly; formulas go to math-verify."""

import logging
import re
import threading
from fractions import Fraction
from itertools import product

from labkit.tasks.answers import final_answer, plain

_DIGITS = r"\d{1,3}(?:(?:,| )\d{3}(?!\d)){1,20}|\d{1,300}"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-)?(?:(?P<whole>\d{{1,9}}) (?=\d{{1,2}}/[1-9]))?"
    rf"(?P<top>(?:(?:{_DIGITS})(?:\.\d{{1,300}})?|(?<!\w)\.\d{{1,300}})(?:e[-+]?\d\d?\b)?)"
    r"(?: ?/ ?(?P<bottom>[1-9]\d{0,300}))?(?P<scale> ?%| percent\b| thousand\b| [mb]illion\b)?"
)
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_FORMULA = re.compile(
    r"\\[a-zA-Z]|[\^√π<>≤≥]|\d ?[+*×] ?\d|\d - \d|\d[abiknxyz]\b"  # commands, operators and coefficients
    r"|\b[a-z] ?[-+*/] ?\d|\d ?[-+*] ?[b-z]\b|^[(\[].*,.*[)\]]$"  # variables, pairs and intervals
)
_SPELT = "zero one two three four five six seven eight nine ten eleven twelve"
_WORDS = {word: str(number) for number, word in enumerate(_SPELT.split())}
_TAIL = 4000  # characters at the end of a reply that are searched for an unmarked answer


def grade_math(reply: str, answer: str | float) -> bool:
    """Does the reply's final answer equal `answer`? With none marked, its last number or formula counts."""
    marked, tail = final_answer(reply), reply[-_TAIL:]
    said = plain(tail if marked is None else marked[:_TAIL])
    gold = plain(final_answer(str(answer)) or str(answer))
    if number := _NUMBER.fullmatch(gold):
        said = _closing_statement(tail) if marked is None else said
        if _hedged(said, marked=marked is not None):
            return False
        said = re.split(r"=|(?<=[\d)]) (?:is|equals|gives) (?=-?\d)", said)[-1].strip()
        said = re.sub(r"(?<=[\w%]) \([^()]*\)", "", said)  # an aside, as in "18 (9 eggs at 2 each)"
        if not _FORMULA.search(said) and not re.search(r"\\boxed\{\d+!\}", reply):
            return _states_number(said, number, first=marked is not None)
    if not said:
        return False
    if marked is None and re.search(r"\$|\\[(\[]", tail):
        return _verify_anywhere(tail, gold)
    return said.replace(" ", "") == gold.replace(" ", "") or _verify_anywhere(f"${_as_latex(said)}$", gold)


def _closing_statement(reply: str) -> str:
    """Bold type in the last line marks an answer; failing that, the last sentence with a number holds it."""
    bold = re.findall(r"\*\*([^*\n]*)\*\*(?!.*=)", reply.strip().rpartition("\n")[2])
    parts = [*re.split(r"\n|\. ", plain(reply)), *map(plain, bold)]
    return next((part for part in reversed(parts) if re.search(r"\d", part)), plain(reply))


def _hedged(text: str, *, marked: bool) -> bool:
    """Does the text offer two different numbers as its answer?"""
    joint = r",? or |, | and " if marked else r",? or "
    number = r"-?\d{1,30}(?:\.\d{1,30})?"
    pairs = re.findall(rf"(?<![\d./])({number})(?:{joint})(?:[a-z] ?= ?)?({number})(?![\d/%])", text)
    return any(Fraction(a) != Fraction(b) for a, b in pairs)


def _readings(number: re.Match[str]) -> set[Fraction]:
    """A percentage may stand for its number or for its fraction."""
    value = Fraction(re.sub("[, ]", "", number["top"])) / int(number["bottom"] or 1) + int(
        number["whole"] or 0
    )
    value *= -1 if number["sign"] else 1
    scale = (number["scale"] or "").strip()
    return {value, value / 100} if scale in ("%", "percent") else {value * _SCALES.get(scale, 1)}


def _states_number(text: str, gold: re.Match[str], *, first: bool) -> bool:
    if not re.search(r"\d", text):
        text = re.sub(r"[a-z-]+", lambda word: _WORDS.get(word[0], word[0]), text.lower())
    text = re.sub(r"^(?:After|In|For|With|If|Over|At) [^,]*, (?=.*\d)", "", text)
    if not (numbers := list(_NUMBER.finditer(text))):
        return False
    pairs = product(_readings(numbers[0 if first else -1]), _readings(gold))
    return any(a == b or (b.denominator > 1 and abs(a - b) < min(abs(b) * 1e-4, 1e-6)) for a, b in pairs)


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
