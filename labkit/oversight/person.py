"""A person as reviewer. Each review is saved as it is given, so a run can stop for one, and be replayed."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from labkit.engine.requests import check_size, digest
from labkit.oversight.reviews import AwaitingReviews, Evidence
from labkit.paths import StrPath, read_document, write_document

FORMAT_VERSION = 1


class Person:
    """Reviews are kept at `path`. Evidence that has none goes unread, or else stops a run that `waits`."""

    def __init__(self, path: StrPath, *, waits: bool = False) -> None:
        self.path, self.waits = Path(path).expanduser(), waits

    def __call__(self, evidence: Sequence[Evidence]) -> list[str | None]:
        saved = self._saved()
        if self.waits and (waiting := [one for one in evidence if _key(one) not in saved]):
            raise AwaitingReviews(waiting)
        return [saved.get(_key(one), {}).get("comment") for one in evidence]

    def submit(self, evidence: Evidence, comment: str | None) -> None:
        """An empty comment says that it is sound, and None skips it."""
        check_size(comment or "", "The comment")
        self._write(self._saved() | {_key(evidence): asdict(evidence) | {"comment": comment}})

    def withdraw(self, evidence: Evidence) -> None:
        self._write({key: saved for key, saved in self._saved().items() if key != _key(evidence)})

    def _write(self, saved: dict[str, dict[str, Any]]) -> None:
        write_document(self.path, "reviews", FORMAT_VERSION, {"reviews": saved})

    def _saved(self) -> dict[str, dict[str, Any]]:
        return read_document(self.path, "reviews", FORMAT_VERSION)["reviews"] if self.path.exists() else {}


def _key(evidence: Evidence) -> str:
    return digest({name: getattr(evidence, name) for name in ("step", "item", "phase", "text")})
