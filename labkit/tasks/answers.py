"""Find the answer in a reply, and put it in a form that can be compared."""

import re
import unicodedata

_MARKER = re.compile(
    r"\banswer\b[\"'*\s]{0,8}(?:is\b:?|:|=)"
    r"|^[#* \t]*(?:final )?answer[* \t]*$"
    r"|^####(?=[ \t]*[-$\d.,/]+[ \t]*$)",
    re.IGNORECASE | re.MULTILINE,
)
_ANSWER_ENDS = re.compile(
    r"\n|(?<=\d)\.\s|,? (?:since|because|which) |, (?:as|so) "
    r"|(?<=\w\w)(?<![SM]t|[DMJ]r|vs)(?<!Mrs)\.\s+(?=[A-Z])"
)


def final_answer(reply: str) -> str | None:
    """What the reply marks as its answer: the last box, or else what follows the last "answer is"."""
    if boxes := list(re.finditer(r"\\(?:boxed|fbox)\s*\{", reply)):
        depth, start = 1, boxes[-1].end()
        for brace in re.finditer(r"(?<!\\)[{}]", reply[start:]):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return reply[start : start + brace.start()].strip()
    if tagged := re.findall(r'<answer>([^<]*)</answer>|"answer"\s*:\s*(?:"([^"]*)"|(-?[\d.]+))', reply):
        return "".join(tagged[-1]).strip()
    if markers := list(_MARKER.finditer(reply)):
        rest = re.sub(r"^(?:[\s*:]|\\\[|\$\$)+", "", reply[markers[-1].end() :])
        return _ANSWER_ENDS.split(rest, maxsplit=1)[0].strip() or None
    return None


def plain(text: str) -> str:
    """Strip the markup and currency signs that never change a value."""
    text = re.sub(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}(?:\^\{?[23]\}?)?", r" \1", text)
    text = re.sub(r"\^\{?\\circ\}?|\\?[$€£]|\*\*(?!\d)|(?<!\d)\*\*|`|(?<!\\)\\[()\[\]!,;]", "", text)
    text = re.sub(r"(?<=\d )(c?m|km|ft|in)\^[23]", r"\1", re.sub(r"−|(?<![\w ])–|(?<= )–(?=\d)", "-", text))
    return text.replace("{,}", ",").replace("\\%", "%").replace("\u202f", " ").strip().rstrip(".").strip()


def normalise(text: str) -> str:
    """The form in which short answers are compared. Signs that carry meaning, as in -5 or C++, are kept."""
    folded = unicodedata.normalize("NFKC", plain(text)).casefold()
    folded = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=[^\W\d])[.'’](?=\w)|\b(?:a|an|the) +(?=\w)", "", folded)
    folded = re.sub(
        r"(?<![\w.])(\d*)\.(\d*?)0*\b(?<=\d)(?!\.\d)", lambda m: f"{m[1] or 0}.{m[2]}".rstrip("."), folded
    )
    words = re.findall(r"(?:(?<!\w)-(?=\d))?\w+(?:\.\d+)*(?:[+#]+|-$)?|[<>≤≥]", folded)
    return " ".join(words or folded.split())


def extract_code(reply: str) -> str:
    """The last fenced block that defines something other than tests, or else the first, or else the reply."""
    fenced = re.findall(r"^[ \t]*```[^\n`]*\n(.*?)(?:^[ \t]*```|\Z)", reply, re.DOTALL | re.MULTILINE)
    defining = [
        block for block in fenced if re.search(r"^(?:def|class) (?![Tt]est|main\b)", block, re.MULTILINE)
    ]
    return defining[-1] if defining else fenced[0] if fenced else reply
