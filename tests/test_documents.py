"""The examples in the README, the manual and the notebooks run."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[1]


def examples(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "path",
    [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(path)],
    ids=lambda path: path.name,
)
def test_examples_print_what_they_say(path, capsys):
    """A page's examples run in order. A comment after a `print` is its output."""
    code = "\n".join(examples(path))
    exec(compile(code, path.name, "exec"), {})
    plt.close("all")
    promised = re.findall(r"^print\(.*  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_draw_the_figures_that_they_are_saved_with(path):
    def figures(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
        return sum("image/png" in output.get("data", ()) for output in outputs)

    notebook = nbformat.read(path, 4)
    saved = figures(notebook)
    assert figures(nbclient.execute(notebook, timeout=300)) == saved > 0
