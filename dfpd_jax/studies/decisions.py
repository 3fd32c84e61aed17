"""The study of a log: fit a learner to it, choose the weight, and write out the rule."""

import textwrap
import warnings
from typing import Any

import jax
import numpy as np
import xarray

import dfpd_jax as dfpd
from dfpd_jax.search.labelling import FORMAT
from dfpd_jax.studies import report
from dfpd_jax.studies.request import Request
from dfpd_jax.tabular.naming import Labels

SUFFIXES = ".csv", ".tsv", ".txt"

_ROLES = "state", "action", "next_state", "episode"
# Each option that names states or actions, and the argument of `preferences` that it fills.
_WISHES = {
    "prefer": "prefer",
    "avoid": "avoid",
    "terminal": "terminal_states",
    "prefer_action": "prefer_actions",
    "avoid_action": "avoid_actions",
}
OPTIONS = *_WISHES, "strength", "column", "encoding", "successors", "draws"

# By default, these keep the drawing and scoring of models to about half a minute.
_MOST_DENSE_ENTRIES = 20_000
_ENTRIES_DRAWN = 4_000_000
_DRAWS = 40, 400
_MOST_PRINTED = 20


def study_log(request: Request) -> report.Report:
    """Checks the request, and then carries it out."""
    others = "forgettings", "seeds", "fresh_seeds", "reading", "axes", "agent"
    request.refuse(others, "does not apply to a log")
    if not request.only(*_WISHES).keys() - {"terminal"}:
        raise ValueError("A log does not say what is wanted. Name states with --prefer or --avoid.")
    log = dfpd.read_log(request.source, **_columns(request), **request.only("encoding"))
    wishes = {argument: _names(request, option, log) for option, argument in _WISHES.items()}
    ideal = dfpd.preferences(log.states, log.actions, **wishes, **request.only("strength"))
    exits = [x for x in wishes["terminal_states"] if x not in wishes["prefer"] + wishes["avoid"]]
    if exits and wishes["prefer"]:
        warnings.warn(
            f"Every step outside the preferred states has a cost, so the rule may end an episode "
            f"in {exits[0]!r} just to end it sooner. To count the cost per step, omit --terminal.",
            stacklevel=2,
        )
    target = request.target("cost", log.states)
    options = request.only("draws", "steps", "temperature", "gamma")
    options["share_of" if target.maximise else "measure"] = target.name
    if "weights" in request.given:
        options["weights"] = request.grid("weights")
    dense = log.visits.size * len(log.states)
    successors = request.given.get("successors", "all" if dense <= _MOST_DENSE_ENTRIES else "seen")
    report.check_folder(request, report.LOG_FILES)

    fit = dfpd.fit_log(log, successors=successors, **request.only("prior"))
    entries = dense if fit.successors is None else fit.successors.size
    options.setdefault("draws", np.clip(_ENTRIES_DRAWN // entries, *_DRAWS))
    advice = dfpd.advise(jax.random.key(request.key), fit, ideal, **options)
    scores = advice.scores
    if target.maximise:
        scores = scores.assign_coords(state=target.name)
    paired = advice.comparison.set_axis([report.BASELINE, "best grid cell"])
    table = report.table(
        paired, ["weight"], target, f"{(scores.sizes['seed'] + 1) // 2} fresh posterior draws"
    )
    tables = {"rule": advice.rule.reindex(log.visits.index), "visits": log.visits}
    contents = (
        xarray.Dataset({"score": advice.scores} | tables, attrs=FORMAT),
        report.curve(scores, "chosen", advice.weight),
        advice.rule,
        log.visits,
        "\n\n".join([_describe(fit, wishes["terminal_states"]), table, _rule(advice)]),
    )
    settings = {"problem": request.source, "score": target.name, "successors": successors}
    found = {"forgetting": fit.forgetting, "prior": fit.prior, "weight": advice.weight}
    files = dict(zip(report.LOG_FILES, contents, strict=True))
    return report.Report(files=files, settings=settings | found)


def _columns(request: Request) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for text in request.given.get("column", ()):
        role, _, name = map(str.strip, text.partition("="))
        if role not in _ROLES or not name or role in columns:
            raise ValueError(
                f"--column must be ROLE=NAME, once for each of the roles {', '.join(_ROLES)}, but "
                f"got {text!r}."
            )
        columns[role] = None if (role, name.lower()) == ("next_state", "none") else name
    return columns


def _names(request: Request, option: str, log: dfpd.Log) -> list[str]:
    """The labels that an option gives. A comma separates them, unless it is part of one."""
    kind, known = ("action", log.actions) if option.endswith("action") else ("state", log.states)
    names = [
        name.strip()
        for text in request.given.get(option, ())
        for name in ([text] if text.strip() in known else text.split(","))
    ]
    Labels(kind, known).find(f"--{option.replace('_', '-')}", names)
    return names


def _describe(fit: dfpd.Fit, terminal: list[str]) -> str:
    log = fit.log
    unseen = [f"{action} in {state}" for state, action in log.unseen if state not in terminal]
    listed = "; ".join(unseen[:_MOST_PRINTED]) + "; ..." * (len(unseen) > _MOST_PRINTED)
    possible = "any state" if fit.successors is None else "only the states that have followed it"
    paragraphs = [
        f"{len(log.transitions):,} transitions, {len(log.states):,} states and "
        f"{len(log.actions):,} actions. A state may lead to {possible}.",
        f"Forgetting factor {fit.forgetting:.9g}, prior count {fit.prior:.3g}, mean log predictive "
        f"probability {fit.log_predictive:.4f}.",
        f"Never seen, so left to the prior ({len(unseen):,}): {listed}."
        if unseen
        else "Every action was seen in every state that is not terminal.",
    ]
    return "\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs)


def _rule(advice: dfpd.Advice) -> str:
    shown = advice.rule.iloc[:_MOST_PRINTED].rename_axis(index=None, columns=None)
    part = "The rule" if len(shown) == len(advice.rule) else "The first rows of the rule"
    return f"{part} at weight {advice.weight:g}:\n{shown.to_string(float_format='{:.3f}'.format)}"
