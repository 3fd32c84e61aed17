"""What can be chosen from one log alone, and how far can its posterior be trusted?

Every choice is made from a log, and scored on the true model behind it, which it never saw.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas

import dfpd_jax as dfpd
from experiments.studies import families, report
from experiments.studies.report import LAMBDA, estimate, line
from experiments.studies.selection import costs, product, tuning

CASES = {
    "Machine, gaps": (families.machine, {"unseen": 1 / 3}),
    "Machine": (families.machine, {"unseen": 0}),
    "Random": (families.random, {"unseen": 0, "sharpness": 1}),
    "Sharp": (families.random, {"unseen": 0, "sharpness": 3}),
    "Sharp, gaps": (families.random, {"unseen": 1 / 3, "sharpness": 3}),
    "Sharp, changed": (families.random, {"unseen": 0, "sharpness": 3, "changed": 0.5}),
}
FITS = {"default": {"forgetting": 1.0, "prior": 1.0}, "fitted": {}}
SETTINGS = product(weight=[1, 0.99, 0.95, 0.7, 0.3, 0.02], temperature=[1, 2, 0.3, 0.03])


@jax.jit(static_argnames="draws")
def judge(key, problem, counts, draws):
    """Each measure `[1 + draws, setting]` of the mean's rules: on the truth, then on draws."""
    learner = dfpd.dirichlet(counts=counts)
    belief, ideal = learner.init(problem.ideal), problem.ideal
    mean, options = learner.model(belief), {name: x.to_numpy() for name, x in SETTINGS.items()}
    rules = jax.vmap(lambda x: dfpd.solve(mean, ideal, **x).rule)(options)
    drawn = jax.vmap(learner.sample, (0, None))(jax.random.split(key, draws), belief)

    def score(model):
        world = dfpd.problem(true_model=model, ideal=ideal, steps=problem.steps)
        return costs(jax.vmap(lambda rule: dfpd.evaluate_exact(world, rule))(rules))

    return jax.vmap(score)(jnp.concatenate([problem.true_model[None], drawn]))


def trials(key, family, shape, logs, draws):
    """By fit and measure, the scores `[log, 1 + draws, setting]`."""
    keys = jax.random.split(key, (2, logs))
    drawn = jax.jit(jax.vmap(lambda key: families.logged(key, family, **shape)))(keys[0])
    drawn, results = jax.device_get(drawn), []
    for i in range(logs):
        problem, columns = jax.tree.map(lambda x, i=i: x[i], drawn)
        frame = pandas.DataFrame(np.transpose(columns), columns=["state", "action", "next_state"])
        log = dfpd.read_log(frame, states=range(families.STATES), actions=range(families.ACTIONS))
        counts = {name: dfpd.fit_log(log, **x).learner().counts for name, x in FITS.items()}
        results.append({name: judge(keys[1, i], problem, x, draws) for name, x in counts.items()})
    return jax.tree.map(lambda *x: np.stack(x), *results)


def chosen(scores, *free):
    """Each log's true score, with the `free` parameters chosen on its posterior draws."""
    expected = np.where(tuning(SETTINGS, *free), scores[:, 1:].mean(1), np.inf)
    return scores[np.arange(len(scores)), 0, expected.argmin(1)]


def study(quick):
    """Fitting λ and the prior, choosing w on posterior draws, and the coverage of intervals."""
    gains, coverage = [], []
    for case in ["Machine, gaps"] if quick else CASES:
        results = trials(jax.random.key(0), *CASES[case], *((12, 19) if quick else (100, 99)))
        for measure, fitted in results["fitted"].items():
            plain, tempered = chosen(fitted), chosen(fitted, "temperature")
            differences = {
                f"fitting {LAMBDA} and the prior": chosen(results["default"][measure]) - plain,
                "then temperature 0.03": plain - fitted[:, 0, SETTINGS.temperature.argmin()],
                "then w from draws": plain - chosen(fitted, "weight"),
                "then temperature from draws": plain - tempered,
                "w on top of that": tempered - chosen(fitted, "temperature", "weight"),
            }
            gains += [line(case, measure, name, *estimate(x)) for name, x in differences.items()]
            for fit in FITS:
                truth, draws = np.split(results[fit][measure][..., 0], [1], axis=1)
                # If the posterior is right, the truth's rank among the draws is uniform.
                rank = ((draws < truth).sum(1) + 0.5) / (draws.shape[1] + 1)
                coverage.append(line(case, measure, fit, *estimate(abs(rank - 0.5) < 0.45)))

    figure, ax = plt.subplots(figsize=(7, 3.6), layout="constrained")
    ax.axvline(0.9, color="0.4", lw=0.8)
    table = pandas.DataFrame(coverage).query("measure == 'cost'")
    report.draw_intervals(ax, table, FITS, "share of logs whose 90% interval holds the true cost")
    ax.legend(title=f"prior and {LAMBDA}")
    figures = {"logs": report.gains_figure(gains, list(differences)[:4]), "coverage": figure}
    return {"logs": gains, "coverage": coverage}, figures


if __name__ == "__main__":
    report.main(study)
