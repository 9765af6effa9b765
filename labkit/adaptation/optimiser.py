"""The optimiser's roles, each played by a language model.

Departs from the paper: the model does not write the skill out. It says where each lesson goes, which a small
model can do, and which keeps every line traceable to its sources.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from labkit.adaptation.checks import missing_tools
from labkit.adaptation.edits import Edit, apply, blocks, outline
from labkit.adaptation.harness import Agent, Harness, Outage
from labkit.adaptation.history import Draft, Lesson, Need, Origin
from labkit.engine import Engine, Prompt, together
from labkit.library import Section, SectionIndex
from labkit.library.words import terms
from labkit.tasks.prompting import chat

_NEED = re.compile(
    r"(?im)^(?:[\W\d]*(?:need|step)s?\W+|[-*\d.) ]*)(.*?\w.*?)\s*\|?\s*\**(?:search|query)\**:\W*?\s*(\S.*)"
)


@dataclass(frozen=True)
class Optimiser:
    """With no `index`, lessons come from the model alone. Unless it `adapts`, a lesson is its sections.

    It reads failures `chunk` at a time, and keeps at most `most` needs. A section, prompt or transcript is
    cut to `chars`. `tokens` is the length of a lesson, and other replies get a multiple of it.
    """

    engine: Engine
    harness: Harness
    index: SectionIndex | None = None
    k: int = 5
    adapts: bool = True
    seed: int = 0
    most: int = 8
    chunk: int = 8
    chars: int = 2000
    tokens: int = 128

    def __post_init__(self) -> None:
        if min(self.k, self.most, self.chunk, self.chars, self.tokens) < 1:
            raise ValueError("k, most, chunk, chars and tokens must each be at least 1.")

    def requirements(self) -> list[Need]:
        """What a first skill should cover, from the descriptions alone."""
        return _needs(self.write("requirements", "", lines=self.most))[: self.most]

    def diagnose(self, skill: str, failures: pl.DataFrame) -> list[Need]:
        """A need for each way of failing: the paper's textual gradients."""
        chunks = [
            partial(self.reflect, "diagnose", outline(skill, words=self.tokens // 4), rows, lines=len(rows))
            for rows in failures.iter_slices(self.chunk)
        ]
        replies = together(chunks)
        merged, *rest = [*map(_needs, replies)] or [[]]
        for need in (need for needs in rest for need in needs):
            if len(merged) < self.most and not self._repeats(need, merged):
                merged.append(need)
        return merged[: self.most]

    def retrieve(self, need: Need) -> list[Section]:
        return self.index.search(need.query, self.k) if self.index else []

    def adapt(self, need: Need, sections: Sequence[Section]) -> Lesson:
        """One short lesson for this harness. If it has a fault, the model tries once more."""
        origins = tuple(Origin(s.source, s.trail, s.repository, s.licence) for s in sections)
        notes = [excerpt(section.text, need.query, self.chars) for section in sections]
        if not self.adapts:
            return Lesson(need, "\n".join(notes), origins, "" if notes else "no section was found")
        shown = "".join(f"Note: {note}\n" for note in notes)
        if self.harness.moves:
            aim = need.requirement[0].lower() + need.requirement[1:].rstrip(".")
            moves = {f"To {aim}, use `{move}`.": move for move in self.harness.moves}
            prompt = self._prompt("adapt", f"Need: {need.requirement}", shown)
            text = Agent(self.engine).ask(prompt, choices=list(moves), max_tokens=self.tokens)
            return Lesson(need, text, origins, move=moves[text])
        for attempt in range(2):
            text = self.write("adapt", f"Need: {need.requirement}", notes=shown, attempt=attempt)
            if not (problem := self._fault(text := _one_line(text))):
                break
        return Lesson(need, text, origins, problem)

    def lessons(self, needs: Sequence[Need]) -> list[Lesson]:
        return together(partial(self.adapt, need, self.retrieve(need)) for need in needs)

    def revise(self, skill: str, lessons: Sequence[Lesson]) -> Draft:
        """Put each lesson at its step. It may replace an old line, but not another of these lessons."""
        old = {block.strip() for block in blocks(skill)}
        for lesson in lessons:
            if not lesson.problem and lesson.text not in skill:
                skill = apply(skill, [self._place(skill, lesson.text, old)])
        return Draft(skill, tuple(lessons))

    def show(self, failures: pl.DataFrame) -> str:
        """Failures as every updater reads them. The task comes last, where a small model heeds it most."""
        labels = {"transcript": "Agent", "result": "Got", "answer": "Wanted", "prompt": "Task"}
        return "\n\n".join(
            "\n".join(f"{label}: {_shorten(row[name], self.chars)}" for name, label in labels.items())
            for row in failures.iter_rows(named=True)
        )

    def reflect(
        self, role: str, skill: str, failures: pl.DataFrame, *, lines: int, package: str = __package__
    ) -> str:
        """A role's reply to some failures. It is not shown the goal, which a small model would recite."""
        question = f"Harness: {self.harness.description}\nSkill:\n{skill}\n\n{self.show(failures)}"
        return self.ask(chat(package, role, question), lines=lines)

    def write(
        self, role: str, question: str, *, notes: str = "", package: str = __package__, **settings: Any
    ) -> str:
        """The reply of the role whose prompt is the package's `prompts/<role>.txt`."""
        return self.ask(self._prompt(role, question, notes, package), **settings)

    def ask(self, prompt: Prompt, *, lines: int = 1, attempt: int = 0) -> str:
        """A reply of about so many lines. A line that the limit cut short is left out."""
        agent, seed = Agent(self.engine), 2 * self.seed + attempt
        text = agent.ask(prompt, temperature=0.7, max_tokens=lines * self.tokens, seed=seed)
        return text.rpartition("\n")[0] if agent.truncated else text

    def _prompt(self, role: str, question: str, notes: str, package: str = __package__) -> Prompt:
        about = f"Job: {self.harness.goal}\n{notes}Harness: {self.harness.description}"
        return chat(package, role, f"{about}\n{question}".strip())

    def _choose(self, role: str, question: str, choices: Sequence[str]) -> str:
        """The first choice is the harmless one, for when a server does not keep to them."""
        [[reply]] = self.engine.generate([chat(__package__, role, question)], choices=choices, max_tokens=16)
        if reply.missing and not (reply.status == "error" and reply.output_tokens):
            raise Outage(reply.error)
        return reply.text if reply.text in choices else choices[0]

    def _repeats(self, need: Need, needs: Sequence[Need]) -> bool:
        """A small model calls nearly any two needs the same, so it sees only those with like words."""
        words = set(terms(need.requirement))
        listed = "".join(
            f"- {other.requirement}\n"
            for other in needs
            if 2 * len(words & set(terms(other.requirement))) > len(words)
        )
        question = f"{listed}New: {need.requirement}"
        return bool(listed) and self._choose("merge", question, ["different", "same"]) == "same"

    def _fault(self, lesson: str) -> str:
        if not lesson or lesson.endswith(":"):
            return "it is unfinished"
        lacking = missing_tools(lesson, self.harness)
        return f"the harness has no {', '.join(lacking)}" if lacking else ""

    def _place(self, skill: str, lesson: str, old: Collection[str]) -> Edit:
        places = dict(enumerate(blocks(skill), 1))
        edits = {"append": Edit("append", text=lesson)}
        edits |= {f"insert {place}": Edit("insert", place, lesson) for place in places}
        edits |= {
            f"replace {n}": Edit("replace", n, lesson)
            for n in _about(lesson, places)
            if places[n].strip() in old
        }
        words = self.tokens // 4
        question = f"{outline(skill, words=words)}\nNew: {' '.join(lesson.split()[:words])}"
        return edits[self._choose("place", question, list(edits)) if places else "append"]


def excerpt(text: str, query: str, chars: int) -> str:
    """The part of a section that begins at the line that best matches the query, on one line."""
    if len(text) > chars:
        lines, wanted = text.split("\n"), set(terms(query))
        text = "\n".join(lines[max(range(len(lines)), key=lambda n: len(wanted & set(terms(lines[n])))) :])
    return " ".join(re.sub(r"`{3,}\w*|~{3,}", "", text).split())[:chars]


def _about(lesson: str, places: Mapping[int, str]) -> list[int]:
    """The blocks that a lesson may replace: it has a quarter of their terms that are rarest in the skill.

    Offered every block, a small model overwrites good lines on other subjects.
    """
    new, old = set(terms(lesson)), {place: set(terms(block)) for place, block in places.items()}
    uses = Counter(term for block in old.values() for term in block)
    fewest = {place: min((uses[term] for term in block), default=0) for place, block in old.items()}
    own = {place: {term for term in old[place] if uses[term] == fewest[place]} for place in old}
    return [place for place, words in own.items() if 4 * len(words & new) >= max(1, len(words))]


def _one_line(reply: str) -> str:
    """Small models reach for a code block and then explain it. Keep the code, inline."""
    inline = re.sub(r"(?s)```\w*\n\s*(.+?)\s*(?:```.*|$)", r"`\1`", reply.removeprefix("Lesson:"))
    return " ".join(re.sub(r"```\w*", "", inline).split())


def _needs(reply: str) -> list[Need]:
    return list(
        {need.strip(): Need(need.strip(), query.strip()) for need, query in _NEED.findall(reply)}.values()
    )


def _shorten(text: str, chars: int) -> str:
    """On one line, since a small model reads only a field's first. Its end says as much as its start."""
    text = " ".join(text.split()) or "nothing"
    return text if len(text) <= chars else f"{text[: chars // 2]} ... {text[-chars // 2 :]}"
