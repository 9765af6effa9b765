"""Skill documents, and search over their sections."""

from labkit.library.index import SectionIndex, choose_skills
from labkit.library.public import public_skills
from labkit.library.sections import Section
from labkit.library.skills import Skill, read_skills, with_skill

__all__ = ["Section", "SectionIndex", "Skill", "choose_skills", "public_skills", "read_skills", "with_skill"]
