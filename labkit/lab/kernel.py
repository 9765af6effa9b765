"""What a run needs of the kernel: the parameters among its variables, a way to ask, and short errors."""

import difflib
import os
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from itertools import dropwhile, takewhile
from types import SimpleNamespace
from typing import Any

from IPython import get_ipython

from labkit.engine import StopRun, progress
from labkit.lab import parameters
from labkit.lab.settings import OPERATIONAL

RUNNING = "LABKIT_NOTEBOOK"  # `labkit run` gives the kernel its file's path
in_widget: ContextVar[bool] = ContextVar("in_widget", default=False)
_INTERRUPTED = "Finished replies and training runs are kept. Run the cell again to go on from there."


class Stopped(StopRun):
    """The reader has something to decide or to run first. It is shown as one line."""

    def _render_traceback_(self) -> list[str]:
        return [f"Stopped. {self}"]


class BadSetting(ValueError):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class Values(SimpleNamespace):
    """The settings in force. Reading one refuses if a parameter has been changed since they were."""

    __slots__ = ("_refuse_if_stale",)

    def __init__(self, refuse_if_stale: Callable[[], None] | None = None, /, **values: Any) -> None:
        super().__init__(**values)
        self._refuse_if_stale = refuse_if_stale

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_") and self._refuse_if_stale:
            self._refuse_if_stale()
        return super().__getattribute__(name)

    @property
    def identity(self) -> dict[str, Any]:
        """What a grid's key knows all of them by."""
        return {name: value for name, value in vars(self).items() if name not in OPERATIONAL}


def declared_in(namespace: Mapping[str, Any], known: Collection[str], *, strict: bool) -> parameters.Schema:
    """The notebook's parameters beyond the `known` ones, with their types.

    Variables keep the order in which they were made: the parameters cell's, papermill's, then the imports.
    An unknown name after the last annotated one is a mistake, if `strict` or if it is like an annotated one.
    """
    annotations = namespace.get("__annotations__", {})
    names = (name for name in namespace if not name.startswith(("_", "PAPERMILL_")))
    onward = dropwhile(lambda name: name not in known and name not in annotations, names)
    plain = str | int | float | list | dict | None
    found = list(takewhile(lambda name: name in annotations or isinstance(namespace[name], plain), onward))
    schema = {name: parameters.as_type(annotations[name]) for name in annotations if name in {*found, *known}}
    if RUNNING not in os.environ and not can_ask():  # `labkit run` has checked the names already
        last = takewhile(lambda name: name not in annotations, reversed(found))
        mistakes = [name for name in last if strict or difflib.get_close_matches(name, schema, cutoff=0.75)]
        parameters.refuse_unknown(mistakes, [*known, *schema])
    return schema if strict else dict.fromkeys(found, Any) | schema


def can_ask() -> bool:
    """Whether a person is there, as in JupyterLab. papermill and nbconvert allow no input."""
    kernel = getattr(get_ipython(), "kernel", None)
    return bool(kernel and (in_widget.get() or kernel.get_parent().get("content", {}).get("allow_stdin")))


def cell_number() -> int:
    return int(getattr(get_ipython(), "execution_count", 0))


def shorten_interrupts() -> None:
    """An interrupt needs no traceback."""

    def show(shell: Any, *_: Any, **__: Any) -> None:
        progress.close_all()
        shell.showtraceback((Stopped, Stopped(_INTERRUPTED), None))

    if shell := get_ipython():
        shell.set_custom_exc((KeyboardInterrupt,), show)
