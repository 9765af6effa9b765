import json
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

MEASURE = """
import polars as pl
from labkit.lab import stats
from labkit.lab.claims import Contrast
from labkit.lab.run import Run
run = Run("07_mine", globals(), {"cpu": {"size": 30}, "smoke": {"size": 30}})
records = run.record("rollouts", pl.DataFrame({"task": range(run.settings.size), "score": 1.0}))
run.claim("AN-1", Contrast("Drift", stats.mean(records)), evidence="simulation", models=[], data="test")
print("so far so good")
assert run.settings.size != 13, "unlucky"
run.finish()
"""


@pytest.fixture
def notebook(tmp_path):
    declared = 'scale: str = "cpu"\nsize: int = None\nmode: str = None\nout: str = None'
    cells = [new_code_cell(declared, metadata={"tags": ["parameters"]}), new_code_cell(MEASURE)]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(
        new_notebook(cells=cells, metadata={"kernelspec": kernel}), path := tmp_path / "07_mine.ipynb"
    )
    return path


def test_a_run_leaves_a_folder_that_claims_can_read(command, notebook, tmp_path):
    before = notebook.read_bytes()
    result = command("labkit", "run", "7", "-p", "size", "40", "--out", "my {runs}")
    assert result.returncode == 0, result.stderr
    assert "AN-1   supported" in result.stdout
    assert notebook.read_bytes() == before
    stored = json.loads((tmp_path / "my {runs}/07_mine/run.json").read_text())
    assert (stored["finished"], stored["settings"]["size"], "torch" in stored["versions"]) == (True, 40, True)
    rows = json.loads(command("labkit", "claims", "--json", "my {runs}").stdout)
    assert len(rows) == 38
    assert [(row["id"], row["n"]) for row in rows if row["verdict"] != "not run"] == [("AN-1", 40)]


def test_a_copy_keeps_its_results_apart_and_may_state_a_claim_of_its_own(command, notebook, tmp_path):
    copy = nbformat.read(notebook, 4)
    copy.cells[1].source = MEASURE.replace('"AN-1"', '"ME-1"').replace("models=", 'statement="Mine", models=')
    nbformat.write(copy, tmp_path / "copy.ipynb")
    result = command("labkit", "run", notebook, "copy.ipynb", "--out", "out")
    assert "AN-1   supported" in result.stdout and "ME-1   supported" in result.stdout
    last = json.loads(command("labkit", "claims", "--json", "--figure", "a.png", "out/copy").stdout)[-1]
    assert (last["id"], last["statement"]) == ("ME-1", "Mine")


def test_a_kernelspec_needs_no_language(command, notebook):
    notebook.write_text(notebook.read_text().replace('"language": "python",', ""))
    assert command("labkit", "run", notebook, "-p", "size", "40", "--out", "out").returncode == 0


def test_a_notebook_needs_no_parameters(command, notebook, tmp_path):
    plain = nbformat.read(notebook, 4)
    plain.cells = [new_code_cell("print(6 * 7)")]
    nbformat.write(plain, notebook)
    assert command("labkit", "run", notebook, "--out", "out").returncode == 0
    assert nbformat.read(tmp_path / "out/07_mine/07_mine.ipynb", 4).cells[-1].outputs[0].text == "42\n"


def test_a_failed_notebook_exits_with_an_error_and_keeps_its_output(command, notebook, tmp_path):
    result = command("labkit", "run", notebook, "-p", "size", "13")
    assert result.returncode == 1
    assert "AssertionError: unlucky" in result.stderr
    [kept] = tmp_path.glob("runs/*/07_mine/07_mine.ipynb")
    assert "so far so good" in str(nbformat.read(kept, 4).cells[-1].outputs)
    assert (kept.parent / "records" / "rollouts.parquet").exists()


@pytest.mark.parametrize("program", ["labkit", "papermill"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("sise", "1", "Unknown parameter 'sise'"), ("size", "big", "'size' must be int")],
)
def test_a_bad_parameter_stops_the_run(command, notebook, program, name, value, message):
    start = ["run", notebook] if program == "labkit" else [notebook, "out.ipynb"]
    result = command(program, *start, "-p", name, value)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "42"], "no notebook '42'"),
        (["run", "--live", "--replay-only"], "not both"),
        (["run", "--refresh", "--scale", "smoke"], "default parameters"),
        (["run", "-p", "seed"], "NAME and a VALUE"),
        (["sweep", "6", "-g", "seed", "1", "-g", "seed", "2", "--out", "x"], "given twice"),
        (["claims", "nowhere"], "no labkit run"),
    ],
)
def test_misuse_gets_one_line(command, arguments, message):
    result = command("labkit", *arguments)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_fetch_says_what_it_could_not_get(command, tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_DATA", str(tmp_path))
    result = command("labkit", "fetch", "--no-models")
    assert result.returncode == 1
    assert "public files are missing" in result.stderr


def test_init_keeps_the_users_edits(command, tmp_path):
    command("labkit", "init", "lab")
    (tour := tmp_path / "lab/notebooks/00_tour.ipynb").write_text("edited")
    assert "Copied 0" in command("labkit", "init", "lab").stdout
    assert tour.read_text() == "edited"


def test_importing_labkit_loads_no_model_library():
    code = (
        "import sys; from labkit import *; assert not {'torch', 'transformers', 'openai'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
