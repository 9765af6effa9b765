"""The review queue in real JupyterLab, worked as a person works it."""

import secrets
import shutil

import nbformat
import pytest
from servers import jupyterlab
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
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    build(tmp_path / "model")
    cells = list(map(nbformat.v4.new_code_cell, [QUEUE, "import os; print('free', os.getpid())"]))
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "queue.ipynb")
    with jupyterlab(tmp_path, token := secrets.token_hex()) as url, playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 1280, "height": 900}
        )
        page.set_default_timeout(180_000)
        page.goto(f"{url}/lab/tree/queue.ipynb?token={token}")
        outputs = page.locator(".jp-OutputArea")

        def choose(command):
            page.get_by_role("menuitem", name="Run", exact=True).click()
            page.locator(f".lm-Menu-item[data-command='{command}']").click()

        def answer(place, button, comment=""):
            outputs.get_by_text(place).wait_for()
            outputs.get_by_role("textbox").fill(comment)
            outputs.get_by_role("button", name=button).click()

        page.get_by_text("| Idle").wait_for()
        choose("runmenu:run-all")
        before = outputs.get_by_text("free").inner_text()  # the kernel runs other cells while the queue waits
        answer("Step 0, item 0", "Submit", "Ask a <b>question</b>.")
        answer("Step 0, item 1", "Skip")
        outputs.get_by_text("Step 1, item 0").wait_for()

        choose("runmenu:restart-and-run-all")
        page.get_by_role("dialog").get_by_role("button", name="Restart").last.click()
        outputs.get_by_text("free").filter(has_not_text=before).wait_for()
        answer("Step 1, item 0", "Submit")
        answer("Step 1, item 1", "Submit")
        shown = outputs.get_by_text("Training has finished").inner_text()
        assert not page.locator(".progress-bar-danger").count()
        page.screenshot(path=tmp_path / "queue.png")
    assert "Summary of step 0: task: Ask a <b>question</b>.\nSummary of step 1: nothing" in shown
