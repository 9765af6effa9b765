"""Split a skill at its CommonMark headings. A `#` inside a code fence is no heading."""

from dataclasses import dataclass

from markdown_it import MarkdownIt

from labkit.library.skills import Skill

# Only the blocks matter, and reading the text inside them takes most of the time.
_PARSER = MarkdownIt("commonmark").disable("inline")


@dataclass(frozen=True)
class Section:
    """`trail` is the headings that lead to this one, and this one. `skill` is its skill's name."""

    heading: str
    text: str
    source: str
    trail: tuple[str, ...]
    skill: str
    repository: str
    licence: str
    score: float = 0.0


def split_sections(skill: Skill, *, whole: bool = False) -> list[Section]:
    """The first section is the description and what precedes any heading, under the skill's name.

    A heading with nothing under it lives on in the trails of its subsections, if it has any.
    """
    lines = skill.body.split("\n")
    # Pasted text often has a no-break space after the #.
    tokens = [] if whole else _PARSER.parse(skill.body.replace("#\xa0", "# "))
    headings = [
        (token.map[0], token.map[1], int(token.tag[1]), tokens[index + 1].content)
        for index, token in enumerate(tokens)
        if token.type == "heading_open" and token.level == 0 and token.map
    ]
    starts = [heading[0] for heading in headings] + [len(lines)]
    parts: list[tuple[tuple[str, ...], str]] = [
        ((skill.name,), "\n\n".join([skill.description, "\n".join(lines[: starts[0]])]))
    ]
    open_headings: dict[int, str] = {}
    for (_, first, level, title), end in zip(headings, starts[1:], strict=True):
        open_headings = {depth: t for depth, t in open_headings.items() if depth < level} | {level: title}
        parts.append((tuple(open_headings.values()), "\n".join(lines[first:end])))
    kept = [(trail, text) for trail, text in parts if text.strip()] or parts[-1:]
    origin = skill.name, skill.repository, skill.licence
    return [
        Section(trail[-1], text.strip("\n").rstrip(), skill.source, trail, *origin) for trail, text in kept
    ]
