"""The manual builds, and its examples and the README's run."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import matplotlib.pyplot as plt
import pytest
from typer.testing import CliRunner

from dfpd_jax import cli

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("path", [x for x in PAGES if blocks(x, "python")], ids=lambda x: x.name)
@pytest.mark.slow
def test_examples_print_what_they_say(path, capsys, tmp_path, monkeypatch):
    """A page's examples run in order. A comment after a `print` is its output."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(path, "python"))
    # There is no cluster here. tests/sweeps/test_processes.py starts a real one.
    with mock.patch.object(jax.distributed, "initialize", autospec=True):
        exec(compile(code, path.name, "exec"), {})
    plt.close("all")
    promised = re.findall(r"^print\(.*  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


def test_no_example_escapes_under_another_language():
    languages = {x for path in PAGES for x in re.findall(r"```(\w+)", path.read_text("utf-8"))}
    assert languages <= {"python", "sh", "text"}


def test_the_manuals_commands_are_understood(monkeypatch):
    """tests/cli/test_command.py carries out each kind of study, on a smaller grid."""
    lines = [x for path in PAGES for block in blocks(path, "sh") for x in block.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("dfpd ")]
    requests = []
    monkeypatch.setattr(cli, "_carry_out", requests.append)
    for command in commands:
        assert CliRunner().invoke(cli.app, command).exit_code == 0, command
    assert len(requests) == len(commands) > 0
    assert all((ROOT / x.source).exists() for x in requests if "/" in x.source)


@pytest.mark.slow
def test_the_manual_builds_without_warnings(tmp_path):
    build = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning"]
    subprocess.run([*build, ROOT / "docs", tmp_path], check=True)
    reference = (tmp_path / "api.html").read_text(encoding="utf-8")
    for name in ("dfpd_jax.solve", "dfpd_jax.Plan.rule", "dfpd_jax.linear.stability"):
        assert f'id="{name}"' in reference
