"""The `dfpd` command."""

import contextlib
import io
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
import typer
from typer.models import OptionInfo

from dfpd_jax.cli.request import DEFAULT_GRID, PLANT_GRIDS, Request

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_FLAGS = {
    "newest_first=True": "--newest-first",
    "is right, pass False": "is right, pass --oldest-first",
    "newest_first=False": "--oldest-first",
    "untried=True": "--untried",
}


def _option(
    text: str, default: object = None, *, metavar: str | None = None, min: int | None = None
) -> OptionInfo:
    """An option that is None unless it is given, so that one with no effect can be refused."""
    shown = "" if default is None else f"  [default: {default}]"
    return typer.Option(help=text + shown, metavar=metavar, min=min)


def _labels(text: str) -> OptionInfo:
    return _option(f"Logs: {text} Repeat it, or use commas.", metavar="NAME")


@app.callback()
def main() -> None:
    """Discounted fully probabilistic design of decision rules."""


@app.command()
def study(
    context: typer.Context,
    problem: Annotated[
        str,
        typer.Argument(
            help="A Gymnasium id, a .npz or .mat problem, a .csv log, or a built-in problem. "
            "paper: a fixed rule on a wrong model. thesis: learning a system that drifts "
            "slightly. switching: learning one whose actions change places. cart_pole, "
            "drifting_gain and unmodelled_lag: linear plants with a wrong design model.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for results and figures.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results in the folder.")
    ] = False,
    key: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes all random numbers.")] = 0,
    score: Annotated[
        str | None,
        _option(
            "'cost' or 'stage_cost' to minimise that, or a state's name to maximise its share of "
            "the steps, or of the endings if it is terminal. Costs are per episode if there are "
            "terminal states or a final loss, and otherwise per step.",
            "s3 for thesis and switching, stage_cost for Gymnasium, otherwise cost",
        ),
    ] = None,
    weights: Annotated[
        str | None,
        _option(
            "The weights to sweep: a list such as 0.1,0.5,1 or FIRST:LAST:COUNT. 1 is always "
            "added, as the baseline.",
            f"{DEFAULT_GRID}, {PLANT_GRIDS[0]} for a plant, or 0.1 to 0.9, 0.95 and 0.99 for a log",
            metavar="GRID",
        ),
    ] = None,
    temperature: Annotated[
        float | None, _option("Fixes the temperature. Lower is greedier.", "tuned")
    ] = None,
    gamma: Annotated[float | None, _option("Classical discounting.", 1)] = None,
    prior: Annotated[
        float | None,
        _option(
            "Fixes a learner's prior count, or its precision for a plant.",
            "tuned, or fitted for a log",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        _option(
            "The length of a run, or of the longest episode.", "the problem's own, or 200", min=1
        ),
    ] = None,
    agent: Annotated[
        Literal["plan", "adaptive"] | None,
        _option(
            "Problems: plan on the design model, or learn while acting.",
            "adaptive for thesis, switching, drifting_gain, and up to 8 states without a design "
            "model, otherwise plan",
        ),
    ] = None,
    forgettings: Annotated[
        str | None,
        _option(
            "Learners: the forgetting factors to sweep.",
            f"{DEFAULT_GRID}, or {PLANT_GRIDS[1]} for a plant",
            metavar="GRID",
        ),
    ] = None,
    episodes: Annotated[
        int | None, _option("Learners: the episodes in a run, over which they learn.", 10, min=1)
    ] = None,
    seeds: Annotated[
        int | None,
        _option(
            "Learners: runs in each cell of the grid. Tuning takes about 300 times as many.",
            "200, or 20 with episodes",
            min=1,
        ),
    ] = None,
    fresh_seeds: Annotated[
        int | None,
        _option("Learners: runs for each row of the table.", "2000, or 200 with episodes", min=2),
    ] = None,
    reading: Annotated[
        Literal["rows", "literal"] | None,
        _option("How to read the paper's modelling error.", "rows"),
    ] = None,
    axes: Annotated[
        str | None,
        _option("The order of a .npz or .mat model's axes, such as next_state,action,state."),
    ] = None,
    prefer: Annotated[list[str] | None, _labels("a state to seek.")] = None,
    avoid: Annotated[list[str] | None, _labels("a state to keep away from.")] = None,
    prefer_action: Annotated[list[str] | None, _labels("an action to favour.")] = None,
    avoid_action: Annotated[list[str] | None, _labels("an action to use sparingly.")] = None,
    forbid: Annotated[list[str] | None, _labels("a state that must never be reached.")] = None,
    forbid_action: Annotated[
        list[str] | None, _labels("an action never to take, or STATE=ACTION for one state.")
    ] = None,
    untried: Annotated[
        bool | None,
        typer.Option("--untried", help="Logs: also advise actions where they were never tried."),
    ] = None,
    terminal: Annotated[list[str] | None, _labels("a state that ends an episode.")] = None,
    strength: Annotated[float | None, _option("Logs: what a preference is worth.", 1)] = None,
    column: Annotated[
        list[str] | None,
        _option(
            "Logs: the column for state, action, next_state or episode, if it has another name. "
            "next_state=None reads the next state from the following row.",
            metavar="ROLE=NAME",
        ),
    ] = None,
    newest_first: Annotated[
        bool | None,
        typer.Option(
            "--newest-first/--oldest-first",
            help="Logs: the order of the rows.  [default: oldest first, unless they look reversed]",
        ),
    ] = None,
    encoding: Annotated[str | None, _option("Logs: the file's encoding.", "UTF-8")] = None,
    successors: Annotated[
        Literal["all", "seen"] | None,
        _option(
            "Logs: whether a state may lead to all states, or to those seen to follow it.",
            "all if the model then has at most 20,000 entries",
        ),
    ] = None,
    draws: Annotated[
        int | None,
        _option(
            "Logs: models drawn to choose the settings and score them.",
            "400, or fewer if they are large",
            min=4,
        ),
    ] = None,
) -> None:
    """Find out whether discounting helps on a problem, or get a decision rule from a log.

    For a problem, tunes the temperature and a learner's forgetting factor and prior, both with
    weight 1 and with a free weight, and sweeps the two factors over a grid. Then compares the
    findings on fresh seeds, beside the best rule on the true model.

    For a log of state, action and next_state, fits the forgetting factor and the prior, chooses the
    weight and the temperature on models drawn from the posterior, and writes the rule as CSV.

    Prints a table, and writes NetCDF results and PNG figures.
    """
    given = {
        name: x
        for name, x in context.params.items()
        if x not in (None, ()) and name not in ("problem", "out", "overwrite", "key")
    }
    # The shell leaves a ~ alone if it is quoted, or follows the = of an option.
    source, out = os.path.expanduser(problem), Path(os.path.expanduser(out))
    request = Request(source=source, out=out, overwrite=overwrite, key=key, given=given)
    _set_up_jax()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label must not cost the results.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            _carry_out(request)
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {_in_options(str(error))}", err=True)
        raise typer.Exit(1) from None
    typer.echo(f"Results and figures are in {out}.")


def _set_up_jax() -> None:
    """Selects float64, and caches compiled code unless the user has chosen a folder or no cache."""
    import jax  # It takes a second, which --help should not.

    jax.config.update("jax_enable_x64", True)
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is None and settings["jax_enable_compilation_cache"]:
        folder = _cache_folder()
        with contextlib.suppress(OSError):  # Without a cache the command is only slower.
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)  # JAX runs the code that it finds there.
            jax.config.update("jax_compilation_cache_dir", str(folder))


def _carry_out(request: Request) -> None:
    from dfpd_jax.cli import decisions, plants, problems, report

    if Path(request.source).suffix.lower() in decisions.SUFFIXES:
        findings = decisions.study_log(request)
    else:
        request.refuse(decisions.OPTIONS, "applies only to a log in a .csv, .tsv or .txt file")
        is_plant = request.source.lower() in plants.AGENTS
        findings = (plants.study_plant if is_plant else problems.study_problem)(request)
    try:
        typer.echo(findings.files[report.SUMMARY])
    finally:  # A closed pipe must not cost the results.
        report.write(request, findings)


def _in_options(message: str) -> str:
    """A message from the library, with the command's flags in place of its keywords."""
    for keyword, flag in _FLAGS.items():
        message = message.replace(keyword, flag)
    return message


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Prints a warning, or removes the damaged file of the command's cache that it reports.

    JAX then compiles the code again, but would never replace the file.
    """
    damaged = re.match(
        r"Error reading persistent compilation cache entry for '(\w+)'", str(message)
    )
    paths = list(_cache_folder().glob(f"{damaged[1]}-*")) if damaged else []
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
    if not paths:
        typer.echo(f"Warning: {message}", err=True)


def _cache_folder() -> Path:
    return platformdirs.user_cache_path("dfpd_jax")
