"""The review queue. Nothing runs while it waits, so the kernel stays free and a headless run goes on."""

import html
from collections.abc import Callable

import ipywidgets

from labkit.oversight.loop import History
from labkit.oversight.person import AwaitingReviews, Person
from labkit.oversight.reviews import Evidence
from labkit.paths import StrPath


class ReviewQueue(ipywidgets.VBox):
    """`train(reviewer)` calls `evolve` on new policies, with a checkpoint. Reviews are saved at `path`.

    It trains until it needs a review that has not been given. `history` is None until it has finished.
    """

    def __init__(self, train: Callable[[Person], History], path: StrPath) -> None:
        self._train, self._person = train, Person(path, waits=True)
        self._waiting: list[Evidence] = []
        self.history: History | None = None
        self.shown = ipywidgets.HTML()
        self.comment = ipywidgets.Textarea(placeholder="What is wrong? Leave it empty if nothing is.")
        self.comment.layout.width = "60%"
        self.submit = ipywidgets.Button(description="Submit", button_style="primary")
        self.skip = ipywidgets.Button(description="Skip")
        self.submit.on_click(lambda _: self._answer(self.comment.value))
        self.skip.on_click(lambda _: self._answer(None))
        super().__init__([self.shown, self.comment, ipywidgets.HBox([self.submit, self.skip])])
        self._advance()

    def _answer(self, comment: str | None) -> None:
        try:
            if self._waiting:
                self._person.submit(self._waiting[0], comment)
                del self._waiting[0]
                self.comment.value = ""
            self._advance()
        except Exception as error:  # a callback's exception would vanish into the log
            self._show(f"{type(error).__name__}: {error}\nThe reviews so far are saved. Submit tries again.")

    def _advance(self) -> None:
        if not self._waiting:
            self._show("Training…", open=False)
            try:
                self.history = self._train(self._person)
            except AwaitingReviews as pause:
                self._waiting = pause.evidence
        if self._waiting:
            one, count = self._waiting[0], len(self._waiting)
            self._show(f"Step {one.step}, item {one.item}, phase {one.phase}. {count} waiting.\n\n{one.text}")
        elif self.history:
            summaries = self.history.versions.select("step", "summary").rows()
            lines = [f"Summary of step {step}: {' | '.join(notes) or 'nothing'}" for step, notes in summaries]
            self._show("\n".join(["Training has finished.", *lines]), open=False)

    def _show(self, text: str, *, open: bool = True) -> None:
        self.shown.value = f"<pre style='white-space: pre-wrap'>{html.escape(text)}</pre>"
        self.comment.disabled = self.submit.disabled = self.skip.disabled = not open
