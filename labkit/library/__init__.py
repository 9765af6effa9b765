"""Skill documents, and search over their sections."""

from labkit.library.index import SectionIndex
from labkit.library.sections import Section
from labkit.library.skills import Skill, read_skills

__all__ = ["Section", "SectionIndex", "Skill", "read_skills"]
