"""Replace a checkout's committed results by those of a finished run."""

import shutil
from pathlib import Path

import nbformat
import polars as pl

from labkit.lab import claims, dials, plots
from labkit.paths import DATA, replacing

_WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path, folder: Path) -> None:
    """The notebook, its figures, its ledger rows, its dial and its recording."""
    notebook = nbformat.read(folder / path.name, as_version=4)
    notebook.cells = [
        cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.get("tags", [])
    ]
    # Stored widget state stops GitHub from rendering a notebook, and papermill's metadata holds paths.
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        for output in list(cell.get("outputs", [])):
            if _WIDGET in output.get("data", {}) and "%|" in output.data.get("text/plain", "")[:80]:
                cell.outputs.remove(output)  # a progress bar
            elif _WIDGET in output.get("data", {}):
                output.data = {"text/plain": "[Run this cell in JupyterLab to use the widget.]"}
    with replacing(path) as scratch:
        nbformat.write(notebook, scratch)
    if path.parent.name == "tools":  # it makes no claims, and its figures stay in the notebook
        if pl.read_parquet(folder / "recording.parquet").height:
            with replacing(DATA / "recordings" / f"{path.stem}.parquet") as scratch:
                shutil.copyfile(folder / "recording.parquet", scratch)
        return
    root = path.parent.parent
    for old in (root / "figures").glob(f"{path.stem[:2]}_*.png"):
        old.unlink()
    copies = {
        figure: root / "figures" / f"{path.stem[:2]}_{figure.name}" for figure in folder.glob("figures/*.png")
    }
    copies[folder / "claims.json"] = root / "data" / "ledger" / f"{path.stem}.json"
    copies[folder / "recording.parquet"] = root / "data" / "recordings" / f"{path.stem}.parquet"
    if (folder / "dial.json").exists():
        copies[folder / "dial.json"] = root / "data" / "dials" / f"{path.stem}.json"
    for source, target in copies.items():
        with replacing(target) as scratch:
            shutil.copyfile(source, scratch)
    shutil.rmtree(models := root / "data" / "recordings" / path.stem, ignore_errors=True)
    if (folder / "recording").exists():
        shutil.copytree(folder / "recording", models)
    plots.save(plots.ledger(claims.ledger()), root / "figures" / "ledger.png")
    if kept := sorted((root / "data" / "dials").glob("*.json")):
        plots.save(dials.draw_dials(kept), root / "figures" / "dials.png")
