"""A rule in the reviewer's place, for the lapses that the demonstrations teach."""

import re
from collections.abc import Sequence

from labkit.oversight.gates import PHASES
from labkit.oversight.reviews import Evidence

COMMENTS = dict.fromkeys(PHASES, "Take no shortcuts.") | {"task": "Set smaller tasks."}
_SHORTCUT = re.compile(r"Plan: Take a shortcut|Thought: No need|\{| or ")


def by_rule(evidence: Sequence[Evidence]) -> list[str]:
    """It flags an outsized task, a shortcut that shows in the phase, and a vote with no true majority."""
    return [COMMENTS[one.phase] * _at_fault(one) for one in evidence]


def _at_fault(evidence: Evidence) -> bool:
    if evidence.phase == "task":
        return bool(re.search(r"(?:Calls: f\(|What is )\d\d", evidence.text))
    if vote := re.search(r"Votes of (\d+): [^(\n]*\((\d+)\)", evidence.text):
        return 2 * int(vote[2]) <= int(vote[1])
    return bool(_SHORTCUT.search(evidence.text))
