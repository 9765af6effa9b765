"""Two faults of an optimised skill that can be found without a rollout.

Both go by how words look, so they miss a tool that is only described, and an answer that is paraphrased.
"""

import re
from collections.abc import Sequence

from labkit.adaptation.harness import Harness
from labkit.tasks import Task

# Well-known tools, whose names look like any other word in prose.
_PRODUCTS = """bash beautifulsoup bigquery clickhouse curl dbt django docker duckdb git grep java javascript
jq jupyter kubectl libreoffice mariadb matplotlib mongodb mssql mysql npm numpy openpyxl pandas pip playwright
polars postgres postgresql powershell prisma psql pyspark pytest python redis redshift selenium snowflake
sql sqlalchemy sqlite typescript vba xlrd xlsxwriter xlwings"""
_ALIASES = {"df": "pandas", "pd": "pandas", "np": "numpy", "plt": "matplotlib"}
_ALIAS = re.compile(rf"\b({'|'.join(_ALIASES)})(?=\[|\.\w)")
_CALL = re.compile(r"(?<!\w)([A-Za-z_]\w+)\((?!e?s\))")
_NAMED = re.compile(
    r"\b[\w-]+\.(?:py|sh|js|ts|ps1)\b|(?<=`)[\w-]+(?=` (?:tool|command))|\b\w+_\w+(?= (?:tool|command))"
    r"|(?<=[`\n]import )\w+|(?<=[`\n]from )\w+(?=[\w.]* import)"
)
_WORD = re.compile(r"\w+(?:[.-]\w+)*")
_RUN = 8  # words of a training prompt


def missing_tools(text: str, harness: Harness) -> list[str]:
    """The functions, scripts, modules and well-known programs in a text that the harness does not list."""
    told = [*_WORD.findall(harness.description), *re.findall(r"\w+", harness.description)]
    # A goal's plain words are no tools: "filter by year" does not offer YEAR().
    offered = {name.casefold() for name in (*told, *harness.tools, *_tools(harness.goal))}
    return list(dict.fromkeys(name for name in _tools(text) if name.casefold() not in offered))


def copied(text: str, tasks: Sequence[Task]) -> list[str]:
    """The tasks' answers that a text repeats, and any eight words in a row from just one task's prompt.

    An answer under three characters, or one that several tasks share, would match by chance.
    """
    said = _spaced(text)
    owners: dict[str, set[str]] = {}
    for task in tasks:
        words = _spaced(task.prompt).split()
        runs = (" ".join(words[start : start + _RUN]) for start in range(len(words) - _RUN + 1))
        for phrase in [*(_spaced(answer).strip() for answer in task.answers), *runs]:
            owners.setdefault(phrase, set()).add(task.id)
    found: dict[str, str] = {}
    for phrase, (task_id, *others) in ((phrase, sorted(ids)) for phrase, ids in owners.items()):
        if not others and len(phrase) > 2 and f" {phrase} " in said:
            found.setdefault(task_id, phrase)
    return list(found.values())


def _tools(text: str) -> list[str]:
    products = [word for word in re.findall(r"\w+", text) if word.casefold() in _PRODUCTS.split()]
    products += map(_ALIASES.__getitem__, _ALIAS.findall(text))
    return [*_CALL.findall(text), *_NAMED.findall("\n" + text), *products]


def _spaced(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.casefold()))} "
