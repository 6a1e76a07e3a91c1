"""Runs the notebooks, whose own assertions hold their prose to what they compute."""

import json
import os

import command
import pytest

NOTEBOOKS = sorted((command.ROOT / "notebooks").glob("*.ipynb"))
MODEL = "distilbert/distilgpt2"


def test_the_notebooks_are_committed_without_outputs():
    cells = [cell for path in NOTEBOOKS for cell in json.loads(path.read_bytes())["cells"]]
    assert NOTEBOOKS and not any(cell.get("outputs") for cell in cells)


def require_model():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    if MODEL in path.read_text(encoding="utf-8"):
        require_model()
    notebook = nbformat.read(path, as_version=4)
    variables = {"LASTBIT": str(command.LASTBIT), "PYTHONPATH": str(command.ROOT / "python")}
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path, env=os.environ | variables)
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("image/png" in data or "<svg" in data.get("text/html", "") for data in shown)
