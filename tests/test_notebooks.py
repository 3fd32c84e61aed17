"""The notebooks run, and are saved with the outputs of a clean run."""

from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
# Training takes minutes, so the test runs every cell on a few short runs.
SHORTENED = {"training": {"1000, 80": "8, 2", "STEPS = 300": "STEPS = 8", "runs=16": "runs=2"}}
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda x: x.stem
)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def figures(notebook):
    """How many figures each cell has."""
    return [
        sum("image/png" in output.get("data", ()) for output in cell.outputs)
        for cell in code_cells(notebook)
    ]


def clutter(notebook):
    """Errors, warnings and progress bars."""
    return [
        output
        for cell in code_cells(notebook)
        for output in cell.outputs
        if output.output_type == "error"
        or output.get("name") == "stderr"
        or any("widget" in kind for kind in output.get("data", ()))
    ]


@each_notebook
def test_a_notebook_is_saved_after_one_clean_run(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert not clutter(notebook)
    assert "widgets" not in notebook.metadata


@each_notebook
@pytest.mark.slowest
def test_a_notebook_runs_and_draws_the_figures_that_it_is_saved_with(path):
    notebook = nbformat.read(path, 4)
    saved = figures(notebook)
    for full, short in SHORTENED.get(path.stem, {}).items():
        (cell,) = (cell for cell in code_cells(notebook) if full in cell.source)
        cell.source = cell.source.replace(full, short)
    nbclient.execute(notebook, cwd=FOLDER, timeout=300)
    assert figures(notebook) == saved
    assert sum(saved) > 0
