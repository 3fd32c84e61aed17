"""The study of a log: fit a learner to it, choose the weight, and write out the rule."""

import textwrap
import warnings
from collections.abc import Container, Sequence

import jax
import numpy as np
import xarray

import dfpd_jax as dfpd
from dfpd_jax.cli import figures, report, tables
from dfpd_jax.cli.request import Keywords, Request
from dfpd_jax.sweeps.labelling import FORMAT
from dfpd_jax.tabular.naming import Labels

SUFFIXES = ".csv", ".tsv", ".txt"

_ROLES = "state", "action", "next_state", "episode"
# Each option that names states or actions, and the argument of `preferences` that it fills.
_WISHES = {
    "prefer": "prefer",
    "avoid": "avoid",
    "forbid": "forbid",
    "terminal": "terminal_states",
    "prefer_action": "prefer_actions",
    "avoid_action": "avoid_actions",
}
_READING = "encoding", "newest_first"
OPTIONS = (
    *_WISHES,
    *_READING,
    *("forbid_action", "untried", "strength", "column", "successors", "draws"),
)

# By default, these keep the drawing and scoring of models to about half a minute.
_MOST_DENSE_ENTRIES = 20_000
_ENTRIES_DRAWN = 4_000_000
_DRAWS = 40, 400
_MOST_PRINTED = 20


def study_log(request: Request) -> report.Report:
    """Checks the request, and then carries it out."""
    others = "forgettings", "seeds", "fresh_seeds", "reading", "axes", "agent", "episodes"
    request.refuse(others, "does not apply to a log")
    if not request.only(*_WISHES).keys() - {"terminal", "forbid"}:
        raise ValueError("A log does not say what is wanted. Name states with --prefer or --avoid.")
    log = dfpd.read_log(request.source, **_columns(request), **request.only(*_READING))
    wishes = {argument: _names(request, option, log) for option, argument in _WISHES.items()}
    more = {"forbid_actions": _forbidden_actions(request, log)} | request.only("strength")
    ideal = dfpd.preferences(log.states, log.actions, **wishes, **more)
    graded = wishes["prefer"] + wishes["avoid"] + wishes["forbid"]
    exits = [x for x in wishes["terminal_states"] if x not in graded]
    if exits and wishes["prefer"]:
        warnings.warn(
            f"Every step outside the preferred states has a cost, so the rule may end an episode "
            f"in {exits[0]!r} just to end it sooner. To count the cost per step, omit --terminal.",
            stacklevel=2,
        )
    target = request.target("cost", log.states, ideal.terminal_states)
    options = request.only("draws", "steps", "temperature", "gamma", "untried")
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
    paired = advice.comparison.set_axis([tables.BASELINE, tables.GRID_CELL, "the logged rule"])
    gain = paired.difference * (1 if target.maximise else -1)
    paired["significant"] &= (gain < 0) | (advice.weight < 1)  # Or else the gain was only rounding.
    samples = f"{(scores.sizes['seed'] + 1) // 2} fresh posterior draws"
    fixed = "temperature" in options
    table = tables.verdicts(paired, ["weight", "temperature"], target, samples, fixed=fixed)
    data = {"rule": advice.rule.reindex(log.visits.index), "visits": log.visits}
    data["logged_score"] = advice.logged_scores
    opening = _describe(fit, wishes["terminal_states"], "untried" in options)
    contents = (
        xarray.Dataset({"score": advice.scores} | data, attrs=FORMAT),
        figures.curve(scores, "chosen", advice.weight),
        advice.rule,
        log.visits,
        "\n\n".join([opening, table, _rule(advice)]),
    )
    settings = {"problem": request.source, "score": target.name, "successors": successors}
    found = {"forgetting": fit.forgetting, "prior": fit.prior}
    found |= {"weight": advice.weight, "temperature": advice.temperature}
    files = dict(zip(report.LOG_FILES, contents, strict=True))
    return report.Report(files=files, settings=settings | found)


def _columns(request: Request) -> Keywords:
    columns: Keywords = {}
    for text in request.given.get("column", ()):
        role, _, name = map(str.strip, text.partition("="))
        if role not in _ROLES or not name or role in columns:
            raise ValueError(
                f"--column must be ROLE=NAME, once for each of the roles {', '.join(_ROLES)}, but "
                f"got {text!r}."
            )
        columns[role] = None if (role, name.lower()) == ("next_state", "none") else name
    return columns


def _split(request: Request, option: str, known: Container[str]) -> list[str]:
    """The labels that an option gives. A comma separates them, unless it is part of one."""
    return [
        name.strip()
        for text in request.given.get(option, ())
        for name in ([text] if text.strip() in known else text.split(","))
    ]


def _names(request: Request, option: str, log: dfpd.Log) -> list[str]:
    kind, known = ("action", log.actions) if option.endswith("action") else ("state", log.states)
    names = _split(request, option, known)
    Labels(kind, known).find(f"--{option.replace('_', '-')}", names)
    return names


def _forbidden_actions(request: Request, log: dfpd.Log) -> dict[str, list[str]]:
    """The actions that --forbid-action rules out in each state. A label may hold = or a comma."""
    meanings = {f"{s}={a}": ([s], a) for s in log.states for a in log.actions}
    meanings |= {action: (list(log.states), action) for action in log.actions}
    forbidden: dict[str, list[str]] = {}
    for text in _split(request, "forbid_action", meanings):
        if text not in meanings:
            state, local, action = map(str.strip, text.rpartition("="))
            Labels("state", log.states).find("--forbid-action", [state] if local else [])
            Labels("action", log.actions).find("--forbid-action", [action])
            text = f"{state}={action}"
        states, action = meanings[text]
        for state in states:
            forbidden.setdefault(state, []).append(action)
    return forbidden


def _describe(fit: dfpd.Fit, terminal: list[str], untried: bool) -> str:
    log = fit.log
    unseen = [f"{action} in {state}" for state, action in log.unseen if state not in terminal]
    possible = "any state" if fit.successors is None else "only the states that have followed it"
    fate = "left to the prior" if untried else "not advised without --untried"
    paragraphs = [
        f"{len(log.transitions):,} transitions, {len(log.states):,} states and "
        f"{len(log.actions):,} actions. A state may lead to {possible}.",
        f"Forgetting factor {fit.forgetting:.9g}, prior count {fit.prior:.3g}, mean log predictive "
        f"probability {fit.log_predictive:.4f}.",
        f"Never tried, so {fate} ({len(unseen):,}): {_some(unseen)}."
        if unseen
        else "Every action was tried in every state that is not terminal.",
    ]
    return "\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs)


def _rule(advice: dfpd.Advice) -> str:
    shown = advice.rule.iloc[:_MOST_PRINTED].rename_axis(index=None, columns=None)
    part = "The rule" if len(shown) == len(advice.rule) else "The first rows of the rule"
    lines = [
        f"{part} at weight {advice.weight:g} and temperature {advice.temperature:.4g}:",
        shown.to_string(float_format="{:.3f}".format),
    ]
    if advice.edge:
        lines.append(
            f"That temperature is the {advice.edge} of those tried. Try --temperature beyond it."
        )
    if advice.unadvised:
        lines.append(f"No advice where the log shows no allowed action: {_some(advice.unadvised)}.")
    return "\n".join(lines)


def _some(names: Sequence[str]) -> str:
    return "; ".join(names[:_MOST_PRINTED]) + "; ..." * (len(names) > _MOST_PRINTED)
