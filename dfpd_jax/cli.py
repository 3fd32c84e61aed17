"""The `dfpd` command."""

import enum
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DEFAULT_GRID = "0:1:11"
_MOST_GRID_VALUES = 10_000


class Example(enum.StrEnum):
    """The built-in problems."""

    PAPER = "paper"
    THESIS = "thesis"
    SWITCHING = "switching"


class Reading(enum.StrEnum):
    """The two readings of the paper's modelling error."""

    ROWS = "rows"
    LITERAL = "literal"


@app.callback()
def main() -> None:
    """Discounted fully probabilistic design of decision rules."""


@app.command()
def study(
    problem: Annotated[
        Example,
        typer.Argument(
            case_sensitive=False,
            help="paper: a fixed rule on a wrong model. thesis: learning a system that drifts "
            "slightly. switching: learning one whose actions change places.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for results and figures.")],
    score: Annotated[
        str | None,
        typer.Option(
            help="'cost' to minimise the cost per step, or a state's name (s1, s2, s3) to maximise "
            "its share of the steps.  [default: cost for paper, otherwise s3]"
        ),
    ] = None,
    weights: Annotated[
        str,
        typer.Option(
            metavar="GRID",
            help="The weights to sweep: a list such as 0.1,0.5,1 or FIRST:LAST:COUNT. "
            "1 is always added, as the baseline.",
        ),
    ] = _DEFAULT_GRID,
    forgettings: Annotated[
        str | None,
        typer.Option(
            metavar="GRID",
            help=f"The forgetting factors to sweep, written likewise.  [default: {_DEFAULT_GRID}]",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs in each cell of the grid.")] = 200,
    fresh_seeds: Annotated[int, typer.Option(min=2, help="Runs for each row of the table.")] = 2000,
    key: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes all random numbers.")] = 0,
    reading: Annotated[
        Reading | None,
        typer.Option(help="How to read the paper's modelling error.  [default: rows]"),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results in the folder.")
    ] = False,
) -> None:
    """Find out whether discounting helps on a problem.

    Sweeps the weight and the forgetting factor over a grid, and tunes them by gradient. Then scores
    three settings on fresh seeds: weight 1 with its best forgetting factor, the best grid cell, and
    the tuned one. Prints a table, and writes NetCDF results and PNG figures.
    """
    from dfpd_jax import report
    from dfpd_jax import study as job

    jax.config.update("jax_enable_x64", True)
    try:
        if reading and problem != Example.PAPER:
            raise ValueError("--reading applies only to the problem 'paper'.")
        subject = job.example(problem.value, (reading or Reading.ROWS).value)
        grid = {"weight": sorted({*_grid("--weights", weights), 1.0})}
        if subject.learns:
            grid["forgetting"] = _grid(
                "--forgettings", _DEFAULT_GRID if forgettings is None else forgettings
            )
        elif forgettings is not None:
            raise ValueError(
                f"--forgettings does not apply to '{problem}', whose agent does not learn."
            )
        score = _score(subject.score if score is None else score, subject.problem.state_names or ())
        report.check_folder(out, overwrite=overwrite)

        findings = job.run(
            subject, grid, score=score, seeds=seeds, fresh_seeds=fresh_seeds, key=key
        )
        typer.echo(job.table(findings))
        settings = {"problem": problem.value, "score": score, "key": key}
        settings |= {} if subject.learns else {"reading": (reading or Reading.ROWS).value}
        report.write(findings, out, settings, overwrite=overwrite)
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
    typer.echo(f"Results and figures are in {out}.")


def _grid(option: str, text: str) -> list[float]:
    try:
        if ":" in text:
            first, last, count = text.split(":")
            if int(count) > _MOST_GRID_VALUES:
                raise OverflowError
            values = np.linspace(float(first), float(last), int(count)).round(12).tolist()
        else:
            values = [float(part) for part in text.split(",") if part.strip()]
    except OverflowError:
        raise ValueError(f"{option} may have at most {_MOST_GRID_VALUES:,} values.") from None
    except ValueError:
        values = []
    if not values or not all(0 <= x <= 1 for x in values):
        raise ValueError(
            f"{option} must be numbers from 0 to 1, written as 0.1,0.5,1 or as FIRST:LAST:COUNT, "
            f"but got {text!r}."
        )
    return sorted(set(values))


def _score(text: str, states: tuple[str, ...]) -> str:
    for name in ("cost", *states):
        if name.casefold() == text.strip().casefold():
            return name
    raise ValueError(
        f"--score must be cost or one of the states {', '.join(states)}, but got {text!r}."
    )
