"""The review queue in real JupyterLab, worked as a person works it."""

import nbformat
import pytest
from browser import choose, running
from tiny import build

# A random model sets no valid question, so each step has two refused tasks to review.
QUEUE = """
from labkit import Engine, ReviewGate
from labkit.oversight.loop import evolve
from labkit.oversight.queue import ReviewQueue
from labkit.oversight.r_zero import RZero
from labkit.training import Policy

def train(person):
    policies = {name: Policy(Engine("model", cache=False), lora_rank=0) for name in ("challenger", "solver")}
    game = RZero(batch=2, max_tokens=4, explained=False)
    saving = {"checkpoint": "checkpoint", "save_every": 0}
    return evolve(game, policies, steps=2, gate=ReviewGate({"task": 1}), reviewer=person, **saving)

ReviewQueue(train, "reviews.json")
"""


@pytest.mark.slow
def test_a_review_given_in_the_browser_outlasts_a_restart_and_is_in_the_summary(tmp_path):
    build(tmp_path / "model")
    cells = list(map(nbformat.v4.new_code_cell, [QUEUE, "import os; print('free', os.getpid())"]))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "queue.ipynb")
    with running(tmp_path / "queue.ipynb") as page:
        outputs = page.locator(".jp-OutputArea")

        def answer(place, button, comment=""):
            outputs.get_by_text(place).wait_for()
            page.wait_for_timeout(800)  # as a person reads it
            outputs.get_by_role("textbox").fill(comment)
            outputs.get_by_role("button", name=button).dblclick(delay=40)

        before = outputs.get_by_text("free").inner_text()  # the kernel runs other cells while the queue waits
        answer("Step 0, item 0", "Submit", "Ask a <b>question</b>.")
        answer("Step 0, item 1", "Skip")
        outputs.get_by_text("Step 1, item 0").wait_for()

        choose(page, "runmenu:restart-and-run-all")
        page.get_by_role("dialog").get_by_role("button", name="Restart").last.click()
        outputs.get_by_text("free").filter(has_not_text=before).wait_for()
        answer("Step 1, item 0", "Submit")
        answer("Step 1, item 1", "Submit")
        shown = outputs.get_by_text("Training has finished").inner_text()
        assert not page.locator(".progress-bar-danger").count()
        page.screenshot(path=tmp_path / "queue.png")
    assert "Summary of step 0: Ask a <b>question</b>.\nSummary of step 1: nothing" in shown
