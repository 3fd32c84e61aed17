"""When does a weight below 1 help an agent that must explore, and what helps more?

Every method gets the same search on the same seeds, and its best setting is scored on fresh ones.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas

import dfpd_jax as dfpd
from experiments.studies import explorers, report

# Each number's values, and the place of the one that the search starts around.
LADDERS = {
    "prior": (2.0 ** np.arange(-10, 8), 8),
    "temperature": (2.0 ** np.arange(-12, 5), 7),
    "weight": (np.array([1e-8, 1e-6, 1e-4, 0.002, 0.02, 0.05, 0.2, 0.5, 0.8, 0.95, 1]), 6),
    "epsilon": (np.append(0, 2.0 ** np.arange(-8, 1)), 5),
    "bonus": (np.append(0, 2.0 ** np.arange(-5, 9)), 7),
    "period": (2.0 ** np.arange(9), 4),
    "rate": (2.0 ** np.arange(-8, 1), 6),
    "hope": (np.append(0, 2.0 ** np.arange(-7, 2)), 6),
}
UNUSED = {"weight": 1.0, "epsilon": 0.0, "bonus": 0.0}
BASE = "prior", "temperature"
METHODS = {
    "temperature": ("mean", BASE),
    "w": ("mean", (*BASE, "weight")),
    "w, optimal pointer": ("optimal", (*BASE, "weight")),
    "ε-greedy": ("mean", (*BASE, "epsilon")),
    "curiosity": ("mean", (*BASE, "bonus")),
    "sampling": ("draws", (*BASE, "period")),
    "Q-learning": ("Q", ("rate", "hope", "epsilon")),
    "ε-greedy + w": ("mean", (*BASE, "epsilon", "weight")),
    "curiosity + w": ("mean", (*BASE, "bonus", "weight")),
    "sampling + w": ("draws", (*BASE, "period", "weight")),
    "sampling + curiosity": ("draws", (*BASE, "period", "bonus")),
}
BATCH = 64


class Case(NamedTuple):
    """A family of problems, its largest reward, and the batches of runs that a trial gets."""

    family: Callable
    scale: float = 1.0
    batches: int = 1
    numbers: tuple = ()
    groups: tuple | None = None


CASES = {
    "chain": Case(explorers.chain, 10.0, 2, (10.0, 0.0)),
    "double loop": Case(lambda key: dfpd.examples.double_loop(), 2.0),
    "RiverSwim": Case(lambda key: dfpd.examples.river_swim()),
    "random": Case(explorers.scattered),
    "bandit": Case(explorers.bandit, batches=16, groups=((0, 1), (0, 1))),
    "tiny": Case(explorers.tiny, batches=16),
}
# In these the chain's small reward does not follow the action at once, or is the better one.
PROBES = {
    "chain, small reward paid late": CASES["chain"]._replace(numbers=(10.0, 1.0)),
    "chain, large reward 3": CASES["chain"]._replace(numbers=(3.0, 0.0), scale=3.0),
}


@functools.cache
def compiled(family, groups, kind):
    """The total rewards of a batch of runs. Runs with the same key meet the same problem."""

    def total(key, setting, scale, numbers):
        drawing, running = jax.random.split(key)
        problem = family(drawing, *numbers)
        if kind == "dual":
            ideal, learner = dfpd.ideal(loss=problem.ideal.loss), dfpd.dirichlet(groups=groups)
            agent = dfpd.dual_plan(ideal, learner, horizon=problem.steps)
        else:
            agent = explorers.agent_for(problem, kind, setting, scale, groups)
        return -problem.steps * dfpd.evaluate(running, problem, agent, runs=1).stage_cost

    return jax.jit(jax.vmap(total, (0, None, None, None)))


def totals(key, case, kind, setting, batches):
    """`[batches * BATCH]`."""
    setting = dict.fromkeys(LADDERS, 1.0) | UNUSED | {k: float(x) for k, x in setting.items()}
    run, keys = compiled(case.family, case.groups, kind), jax.random.split(key, (batches, BATCH))
    return np.concatenate([run(x, setting, case.scale, case.numbers) for x in keys])


def search(score, names, starts):
    """The best setting from a coarse grid, widened until no neighbour is better.

    The `starts` are further settings to try, and a method that joins two gets both of their best.
    """
    ladders, known = [LADDERS[name][0] for name in names], {}

    def setting_at(place):
        return {name: x[i] for name, x, i in zip(names, ladders, place, strict=True)}

    def best_of(places):
        for place in places:
            if place not in known and all(
                0 <= i < len(x) for i, x in zip(place, ladders, strict=True)
            ):
                known[place] = np.nan_to_num(score(setting_at(place)), nan=-np.inf)
        return max(known, key=known.get)

    middle = [LADDERS[name][1] for name in names]
    grid = [] if starts else itertools.product(*((i - 3, i, i + 2) for i in middle))
    given = [
        tuple(
            int(abs(x - start.get(name, x[i])).argmin())
            for name, x, i in zip(names, ladders, middle, strict=True)
        )
        for start in starts
    ]
    place, before = best_of([*given, *grid]), None
    while place != before:
        moves = np.concatenate([step * np.eye(len(names), dtype=int) for step in (-2, -1, 1, 2)])
        place, before = best_of(map(tuple, (moves + np.array(place)[None]).tolist())), place
    return setting_at(place)


def advised():
    """The curious, greedy setting whose worst problem is nearest to that problem's best."""
    choosing, _ = jax.random.split(jax.random.key(0))
    grid = itertools.product(2.0 ** np.arange(-6, 0), 2.0 ** np.arange(-2, 2))
    settings = [{"prior": prior, "temperature": 1e-4, "bonus": bonus} for prior, bonus in grid]
    found = np.array(
        [
            [totals(choosing, x, "mean", y, x.batches).mean() for x in CASES.values()]
            for y in settings
        ]
    )
    return settings[(found / found.max(0)).min(1).argmax()]


def frozen_lake(setting, seeds, episodes):
    """The return in the last quarter of the episodes, of an agent that is told only the sizes."""
    agent = dfpd.adaptive_agent(
        dfpd.ideal(rule=np.full((17, 4), 0.25), terminal_states=[16]),
        dfpd.dirichlet(prior=setting["prior"]),
        loss_learner=dfpd.gaussian_loss(),
        gamma=explorers.GAMMA,
        temperature=setting["temperature"],
        curiosity=setting["bonus"] / setting["temperature"],
    )
    runs = (
        dfpd.run_gymnasium(jax.random.key(i), "FrozenLake-v1", agent, episodes=episodes)
        for i in range(seeds)
    )
    returns = [run.returns[-episodes // 4 :].mean() for run in runs]
    return [report.line("FrozenLake", "return", "advised", *report.estimate(returns))]


def contest(name, case, methods, fresh_batches, common=None):
    """Each method's total on fresh seeds, and its paired gain over tuning the temperature."""
    choosing, scoring = jax.random.split(jax.random.key(0))
    best, fresh, lines = {}, {}, []

    def report_on(method, kind, setting):
        fresh[method] = totals(scoring, case, kind, setting, fresh_batches * case.batches)
        text = ", ".join(f"{k}={x:.3g}" for k, x in setting.items())
        gain = fresh[method] - fresh["temperature"]
        lines.append(report.line(name, "total", method, *report.estimate(fresh[method]), text))
        lines.append(report.line(name, "gain", method, *report.estimate(gain), text))

    for method in methods:
        kind, names = METHODS[method]
        parts = [best[part] for part in method.split(" + ") if part in best]
        starts = [UNUSED | x for x in parts] + [a | b for a, b in itertools.permutations(parts, 2)]
        best[method] = search(
            lambda x, kind=kind: totals(choosing, case, kind, x, case.batches).mean(), names, starts
        )
        report_on(method, kind, best[method])
    if common:
        report_on("advised", "mean", common)
    if case.family in (explorers.bandit, explorers.tiny):
        report_on("dual plan", "dual", {})
    return lines


def draw(lines):
    """Each method's gain over tuning the temperature, with a panel for each problem."""
    table = pandas.DataFrame(lines).query("measure == 'gain' and case in @CASES")
    methods = list(table.quantity.unique())
    figure, axes = plt.subplots(2, 3, sharey=True, figsize=(11, 7), layout="constrained")
    for ax, (case, part) in zip(axes.flat, table.groupby("case", sort=False), strict=False):
        ax.axvline(0, color="0.4", lw=0.8)
        heights = part.quantity.map(methods.index)
        ax.errorbar(part.value, heights, xerr=2 * part.error, fmt="o", color=report.COLOURS[0])
        ax.set(title=case, yticks=range(len(methods)), yticklabels=methods)
        ax.yaxis.set_inverted(True)
    figure.supxlabel("gain in total reward over a tuned temperature (bars: 2 standard errors)")
    return figure


def study(quick):
    """Ways of exploring, each tuned alike."""
    if quick:
        lines = contest("tiny", CASES["tiny"]._replace(batches=4), ["temperature", "curiosity"], 32)
    else:
        common = advised()
        lines = [x for name, case in CASES.items() for x in contest(name, case, METHODS, 8, common)]
        probing = "temperature", "w", "curiosity"
        lines += [x for name, case in PROBES.items() for x in contest(name, case, probing, 8)]
        lines += frozen_lake(common, 4, 2000)
    return {"exploring": lines}, {"exploring": draw(lines)}


if __name__ == "__main__":
    report.main(study)
