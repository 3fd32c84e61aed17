"""The study of any problem: tune with and without discounting, sweep, and compare the findings."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Collection
from typing import NoReturn

import jax
import numpy as np
import pandas
import xarray

from dfpd_jax.cli import figures, report, scoring, searching, tables
from dfpd_jax.cli.request import Request
from dfpd_jax.cli.subjects import Subject
from dfpd_jax.sweeps.comparing import paired_table
from dfpd_jax.sweeps.labelling import FORMAT

# A difference below this part of the score may come from rounding, or from where tuning stopped.
_RESOLUTION = 1e-6
_MOST_NAMED_CELLS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """What a study found.

    Attributes:
        swept: The results over the grid, with the other settings as tuned.
        paths: The best settings and their "objective", along ("attempt", "step").
        comparison: Fresh results for the rows of the table, along ("setting", "seed").
    """

    swept: xarray.Dataset
    paths: xarray.Dataset
    comparison: xarray.Dataset


def carry_out(
    request: Request, subject: Subject, names: Collection[str]
) -> tuple[Study, dict[str, report.Content]]:
    """Runs a study that will write the files `names`, and makes those that every problem has."""
    report.check_folder(request, names)
    study = run(request.key, subject)
    return study, {
        "sweep.nc": study.swept,
        "tuning.nc": study.paths,
        "comparison.nc": study.comparison,
        "sweep.png": figures.landscape(subject.target, study.swept, study.comparison),
        report.SUMMARY: f"{subject.description}\n\n{_summary(subject, study.comparison)}",
    }


def run(seed: int, subject: Subject) -> Study:
    """Runs a study. Each of its stages has random numbers of its own, which `seed` fixes."""
    rounds, ranges = searching.schedule(subject.seeds), list(subject.ranges.values())
    batch = max(subject.fresh_seeds, *(2 * x.candidates * x.seeds for x in rounds))
    results = scoring.scorer(seed, subject, batch)

    def losses(settings: np.ndarray, seeds: int) -> np.ndarray:
        return _losses(subject, results(settings, seeds))

    def choose(*found: np.ndarray) -> np.ndarray:
        # Whatever else is good about a discounted setting, weight 1 gets it too.
        settings = np.array([*found, *([1.0, *x[1:]] for x in found)])
        settings = pandas.DataFrame(settings).drop_duplicates().to_numpy()
        return settings[_choice(subject, settings, losses(settings, subject.fresh_seeds))]

    search = functools.partial(searching.search, np.random.default_rng(seed), losses)
    paths, reached = search(ranges, rounds)
    baseline, tuned = choose(*paths[:, -1])
    if tuned[0] < 1:  # Discounting may only have had the luckier search, so weight 1 gets two more.
        again = search([searching.Range.fixed(1.0), *ranges[1:]], rounds, paths[:, -1])
        paths, reached = np.r_[paths, again[0]], np.r_[reached, again[1]]
        baseline, tuned = choose(*paths[:, -1])
    cells = np.array([(*x, *tuned[len(x) :]) for x in itertools.product(*subject.grid.values())])
    swept = results(cells, subject.seeds or 1)
    cell = _best_cell(subject, cells, _losses(subject, swept), baseline)
    baseline, tuned = choose(baseline, tuned, cell)
    fresh = results(np.array([baseline, cell, tuned]), subject.fresh_seeds)
    fresh = fresh.assign_coords(setting=[tables.BASELINE, tables.GRID_CELL, tables.TUNED])
    return Study(
        swept=_as_grid(subject, swept),
        paths=_history(subject, paths, reached, tuned),
        comparison=scoring.with_yardstick(subject, fresh),
    )


def _losses(subject: Subject, results: xarray.Dataset) -> np.ndarray:
    return subject.target.of(results).values * (-1 if subject.target.maximise else 1)


def _choice(subject: Subject, settings: np.ndarray, losses: np.ndarray) -> list[int]:
    """The best row with weight 1, and then the best of all if it is surely better, or the same."""
    means = searching.mean_losses(losses)
    plain = int(np.where(settings[:, 0] == 1, means, np.inf).argmin())
    if settings[plain, 0] < 1 or np.isinf(means[plain]):
        _refuse(subject, settings[settings[:, 0] == 1], losses[settings[:, 0] == 1])
    best = int(means.argmin())
    table = _paired(subject, {tables.BASELINE: losses[plain], tables.TUNED: losses[best]})
    return [plain, best if table.significant[tables.TUNED] else plain]


def _refuse(subject: Subject, settings: np.ndarray, losses: np.ndarray) -> NoReturn:
    """Says why none of the `settings`, which have weight 1, has a finite score."""
    opening = f"The {subject.target.title} is not finite for any setting with weight 1, since"
    if not np.isnan(losses).any(1).all():
        raise ValueError(
            f"{opening} the agent does what the ideal forbids. Give that a finite loss, or choose "
            "a state's share with --score."
        )
    try:  # Outside a sweep, a failure names its cause.
        subject.run(jax.random.key(0), settings[0], runs=subject.fresh_seeds)
    except ValueError as error:
        raise ValueError(f"{opening} the runs fail. {error}") from None
    raise ValueError(f"{opening} a few of the runs fail.")


def _best_cell(
    subject: Subject, cells: np.ndarray, losses: np.ndarray, otherwise: np.ndarray
) -> np.ndarray:
    """The best cell that discounts. One with a failed run is named, and passed over.

    At weight 0 no step counts, and only the rule for ties is left, so that is no candidate.
    """
    means = searching.mean_losses(losses)
    if len(failed := cells[np.isnan(losses).any(1), : len(subject.grid)]):
        listed = ", ".join(str(tuple(x)) for x in failed[:_MOST_NAMED_CELLS].tolist())
        warnings.warn(
            f"Runs failed in {len(failed)} of the {len(cells)} cells of "
            f"({', '.join(subject.grid)}): {listed}{', ...' * (len(failed) > _MOST_NAMED_CELLS)}.",
            stacklevel=2,
        )
    means[np.isin(cells[:, 0], (0, 1))] = np.inf
    return cells[means.argmin()] if np.isfinite(means.min()) else otherwise


def _as_grid(subject: Subject, swept: xarray.Dataset) -> xarray.Dataset:
    others = {name: swept[name].item(0) for name in subject.ranges if name not in subject.grid}
    cells = scoring.unstacked(swept.drop_vars(subject.ranges), "setting", dict(subject.grid))
    return cells.assign_coords(others)


def _history(
    subject: Subject, paths: np.ndarray, reached: np.ndarray, tuned: np.ndarray
) -> xarray.Dataset:
    columns = dict(zip(subject.ranges, np.moveaxis(paths, -1, 0), strict=True))
    data = {
        name: (("attempt", "step"), x) for name, x in (columns | {"objective": reached}).items()
    }
    winner = int((paths[:, -1] == tuned).sum(1).argmax())
    return xarray.Dataset(data, {"step": range(paths.shape[1])}, FORMAT | {"winner": winner})


def _paired(subject: Subject, scores: dict[str, np.ndarray]) -> pandas.DataFrame:
    """The table of `compare`, in which any row but the baseline may have failed, and is NaN."""
    # Two equal samples have the mean of an exact score, and no error.
    copies = 2 if subject.seeds is None else 1
    finite = {
        name: row.repeat(copies)
        for name, row in scores.items()
        if name == tables.BASELINE or np.isfinite(row).all()
    }
    table = paired_table(finite, tables.CONFIDENCE).reindex(list(scores))
    least = _RESOLUTION * max(abs(table["mean"][tables.BASELINE]), subject.unit)
    return table.assign(significant=table.significant.eq(True) & (abs(table.difference) > least))


def _summary(subject: Subject, rows: xarray.Dataset) -> str:
    scores = {row.setting.item(): row.values for row in subject.target.of(rows)}
    table = _paired(subject, scores).assign(**{x: rows[x].values for x in subject.ranges})
    samples = None if subject.seeds is None else f"{subject.fresh_seeds} fresh seeds"
    edges = [
        f"For '{row}', the {name} is at the edge of what was searched, {edge:.6g}."
        for row in (tables.BASELINE, tables.TUNED)[: 1 + (table.weight[tables.TUNED] < 1)]
        for name, searched in subject.ranges.items()
        if (edge := searched.edge(table[name][row])) is not None
    ]
    fixed = any(low == high for low, high in (x.limits for x in subject.ranges.values()))
    worded = tables.verdicts(table, list(subject.ranges), subject.target, samples, fixed=fixed)
    return "\n".join([worded, *edges])
