"""The protocol's request for a tool, for an agent that works outside a delegation loop."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from labkit.delegation.protocol import Action, Findings, Report
from labkit.engine import Call, Engine, Episode, Reply
from labkit.tasks.prompting import chat


@dataclass(frozen=True)
class Asking:
    """An agent finishes, or asks to be revised with one of the `tools` that it has not had.

    If `checked`, it asks just when its draft has a word or number that it has not seen, and its model only
    picks the tool. Otherwise its model decides both, which small models do at chance.
    """

    tools: tuple[str, ...]
    checked: bool = True

    def __call__(
        self, engine: Engine, seen: str, draft: str, had: Sequence[str]
    ) -> Episode[tuple[str, list[Reply]]]:
        """The tool that it asks for, or "" for none, and the replies that this took."""
        asks = [Action("revise", wants="tool", request=tool) for tool in self.tools if tool not in had]
        drafted = _words(draft)
        if not asks or (self.checked and drafted and drafted <= _words(seen)):
            return "", []
        actions = asks if self.checked else [Action("finish"), *asks]
        if len(actions) == 1:
            return actions[0].request, []
        reports = {str(Report("", action, Findings())): action.request for action in actions}
        [reply] = yield Call(
            engine, chat(__package__, "ask", f"{seen}\nDraft: {draft}"), choices=list(reports)
        )
        return reports.get(reply.text, ""), [reply]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
