"""The programs in the released manual still run, with a smaller model and fewer steps."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import polars as pl
import pytest
from typer.testing import CliRunner

from labkit import read_tasks
from labkit.lab.cli import app
from labkit.training import grpo, run_grid, warm_start

RELEASED = json.loads((Path(__file__).parent / "v1" / "examples.json").read_text())
SHORTER = {
    "360M": "135M",
    "(prompt, reply), ...": "('a', 'b')",
    "[0, 20]": "[]",
    '(20, "test")': '(1, "test")',
}
SHORTER |= {
    "hidden=1)": "hidden=1, batch=1, n=2, max_tokens=4)",
    "steps=100": "steps=1, max_tokens=4, n=2, batch=1",
}
SHORTER |= dict.fromkeys(["steps=200", "steps=20", "steps=3"], "steps=1")
UPGRADED = {"exams.group_by": "exams.drop('task').group_by"}  # the changelog's step for polars 2


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(RELEASED.keys() - {"adding-a-paper"}))
def test_a_pages_examples(page, tmp_path, monkeypatch, server, root):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(root / "data" / "skills" / "corpus", "skills")
    Path("tasks.csv").write_text(
        "prompt,answer\n" + "\n".join(f"What is {n} + 1?,{n + 1}" for n in range(12))
    )
    calls = [f"Factor x^2 - {n},{agent},{n % 2},0.001" for n in range(12) for agent in ("small", "large")]
    for name in ("log.csv", "today.csv"):
        Path(name).write_text("\n".join(["query,agent,outcome,cost", *calls]))
    names = {"warm_start": warm_start, "grpo": grpo, "run_grid": run_grid, "tasks": read_tasks("tasks.csv")}
    names["trial"] = lambda seed, rate: pl.DataFrame({"score": [rate]})
    given = set(names)
    for example in RELEASED[page]:
        for old, new in (SHORTER | UPGRADED | {"http://127.0.0.1:8000/v1": server.url}).items():
            example = example.replace(old, new)
        exec(example, names)
    assert names.keys() - given - {"__builtins__"}


@pytest.mark.slow
@pytest.mark.parametrize("manual", ["released", "current"])
def test_the_notebook_of_adding_a_paper(manual, tmp_path, monkeypatch, root):
    monkeypatch.chdir(tmp_path)
    blocks = RELEASED["adding-a-paper"]
    if manual == "current":
        settings, *blocks = re.findall(
            r"(?s)```python\n(.*?)```", (root / "docs/adding-a-paper.md").read_text()
        )
        (folder := tmp_path / "configs" / "07_name").mkdir(parents=True)
        (folder / "settings.py").write_text(settings)
        (folder / "smoke.yaml").write_text("test_tasks: 2")
    # The page's first step adds the claim to the lab's list.
    cells = [nbformat.v4.new_code_cell(block.replace("XY-1", "AN-1")) for block in blocks]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "07_name.ipynb")
    result = CliRunner().invoke(app, ["run", "07", "--scale", "smoke", "--out", "out"])
    assert result.exit_code == 0, result.output
    assert len(pl.read_parquet("out/07_name/records/bare.parquet")) == 2
