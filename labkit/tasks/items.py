"""What any training loop hands to a supervisor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Item:
    """A task and its first solution: what each phase shows, and the `answers` that no comment may give."""

    shown: Mapping[str, str]
    answers: tuple[str, ...] = ()


# From a step's items, its number and a memory to the next step's guidance. The loop's checkpoint keeps the
# memory, so it must hold only JSON. Rows in its list "reviews" become the loop's frame of reviews.
Supervisor = Callable[[Sequence[Item], int, dict[str, Any]], str]
