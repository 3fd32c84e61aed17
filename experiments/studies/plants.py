"""Does a weight below 1 help to control a linear plant whose design model is wrong?"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import dfpd_jax as dfpd
from experiments.studies import report
from experiments.studies.selection import costs, held_out, product, tuning, weight_contests

# An unstable loop's cost is astronomical, and would swamp every mean.
WORST = 1000.0


def planned(key, problem, ideal, **options):
    """The exact score of the design model's plan."""
    plan = dfpd.linear.solve(problem.design_model, ideal, allow_unstable=True, **options)
    return dfpd.evaluate_exact(problem, plan)


def learnt(key, problem, ideal, *, prior, forgetting, **options):
    """One run of an agent that starts from the design model."""
    learner = dfpd.linear.regression(problem.design_model, precision=prior, forgetting=forgetting)
    return dfpd.evaluate(key, problem, dfpd.adaptive_agent(ideal, learner, **options), runs=1)


def experiment(score, pool, key, *, variance, temperature, **setting):
    """The logarithms of the costs, on a plant that is drawn from a pool."""
    plant_key, run_key = jax.random.split(key)
    problem = jax.tree.map(lambda x: jax.random.choice(plant_key, x), pool)
    # Scaling both leaves the feedback as it is, and scales the variance of the action.
    covariance = variance * problem.ideal.action_covariance
    ideal = dataclasses.replace(problem.ideal, action_covariance=covariance)
    result = score(run_key, problem, ideal, temperature=temperature * variance, **setting)
    return {f"ln {name}": jnp.log(jnp.fmin(x, WORST)) for name, x in costs(result).items()}


def study(quick):
    """The three linear examples, over a range of errors in the design model."""
    axes = {
        "weight": [1, 0.1] if quick else [1, 0.9, 0.7, 0.4, 0.1, 0.02],
        "temperature": [1, 0.1] if quick else [1, 4, 2, 1.4, 0.7, 0.5, 0.3, 0.1, 0.03, 0.01],
        "gamma": [1] if quick else [1, 0.95, 0.8],
        "variance": [1, 0.01],
    }
    learning = {"temperature": [1, 3, 0.3, 0.1], "weight": [1, 0.9, 0.5, 0.1], "gamma": [1, 0.5]}
    learning |= {"prior": [1, 0.1, 0.01], "forgetting": [1, 0.95, 0.85]}
    cases = {
        "Lag of 0.02 to 0.2 s": (dfpd.examples.unmodelled_lag, (0.02, 0.2), planned, {}),
        "Cart of 0.5 to 1.5 kg": (dfpd.examples.cart_pole, (0.5, 1.5), planned, {}),
        "Cart of 1.5 to 3 kg": (dfpd.examples.cart_pole, (1.5, 3), planned, {}),
        "Gain drifting to 0.3 to 4": (dfpd.examples.drifting_gain, (0.3, 4), learnt, learning),
    }
    lines, sizes = [], (8, 8) if quick else (60, 300)
    for case, (example, extent, score, more) in list(cases.items())[: 1 if quick else None]:
        plants = [example(x) for x in np.linspace(*extent, 2 * sizes[0])]
        pools = (jax.tree.map(lambda *x: np.stack(x), *plants[i::2]) for i in (0, 1))
        choosing, scoring = (functools.partial(experiment, score, pool) for pool in pools)
        settings = product(**axes | more)
        rivals = [name for name in settings if name not in ("weight", "variance")]
        contests = weight_contests(settings, rivals)
        certain = tuning(settings, *rivals, "variance")
        contests["less noise on top"] = tuning(settings, *rivals), certain
        contests["w on top of that"] = certain, tuning(settings, *settings)
        key = jax.random.key(0)
        lines += held_out(key, choosing, {case: {}}, settings, contests, sizes, scoring)[0]
    figure = report.gains_figure(lines, ["w alone", "all but w", "w on top", "less noise on top"])
    return {"plants": lines}, {"plants": figure}


if __name__ == "__main__":
    report.main(study)
