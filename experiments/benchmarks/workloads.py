"""A typical call of each public function, as a function of one number between 0 and 1."""

import functools
import io
import tempfile

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas

import dfpd_jax as dfpd

KEY = jax.random.key(0)
# States and actions for planning and for learning, a linear system's order, and a log's rows.
SIZES = {"small": ((6, 3), (6, 3), 3, 2000), "large": ((400, 5), (36, 3), 24, 200_000)}
NO_GRADIENT = "grad", "jit-grad"
UNTRACED = "jit", "vmap", *NO_GRADIENT


def workloads(size):
    """By name, each function and the interfaces that it does not have."""
    planning, learning, order, rows = SIZES[size]
    traced = planners(*planning) | learners(*learning) | linear(order)
    calls = {name: (f, NO_GRADIENT * ("simulate" in name)) for name, f in traced.items()}
    untraced = drivers(*learning) | readers(*learning, rows, size == "large")
    return calls | {name: (f, UNTRACED) for name, f in untraced.items()}


def tabular(states, actions):
    """A random dense problem of 100 steps."""
    rng = np.random.default_rng(0)
    model, target = rng.dirichlet(np.ones(states), (2, states, actions))
    ideal = dfpd.ideal(model=target, rule=rng.dirichlet(np.ones(actions), states))
    return dfpd.problem(true_model=model, ideal=ideal, steps=100)


def planners(states, actions):
    """Building a known model, solving it and scoring the plan."""
    problem, rng = tabular(states, actions), np.random.default_rng(1)
    model, ideal, loss = problem.true_model, problem.ideal, rng.random((states, actions))
    successors = rng.integers(30 * states, size=(30 * states, actions, 4))
    chances = rng.dirichlet(np.ones(4), successors.shape[:2])
    sparse = dfpd.sparse_model(successors, chances), dfpd.ideal(loss=np.tile(loss, (30, 1)))

    def plan(x, **options):
        return dfpd.solve(model, ideal, weight=x, **options)

    def blend(x):
        return x * model + (1 - x) * ideal.model

    def exact(x, **options):
        return dfpd.evaluate_exact(problem, plan(x), **options).cost

    return {
        "ideal": lambda x: dfpd.ideal(model=blend(x)).model.std(),
        "problem": lambda x: dfpd.problem(
            true_model=blend(x), ideal=ideal, steps=9
        ).true_model.std(),
        "from_axes": lambda x: dfpd.from_axes(blend(x), "next_state action state").std(),
        "sparse_model": lambda x: dfpd.sparse_model(
            successors, x * chances + (1 - x) / 4
        ).probabilities.std(),
        "preferences": lambda x: dfpd.preferences(
            states, actions, prefer=0, strength=x
        ).arrival_loss.sum(),
        "normalised_ideal": lambda x: dfpd.normalised_ideal(
            model, ideal, temperature=x
        ).ideal.model.std(),
        "solve": lambda x: plan(x).gain,
        "solve, sparse": lambda x: dfpd.solve(*sparse, weight=x).gain,
        "solve, horizon 100": lambda x: plan(x, horizon=100).rule.std(),
        "evaluate_exact": exact,
        "evaluate_exact, long run": functools.partial(exact, long_run=True),
        "simulate a plan": lambda x: dfpd.simulate(KEY, problem, plan(x)).states[-1],
        "evaluate a plan, 64 runs": lambda x: dfpd.evaluate(KEY, problem, plan(x), runs=64).cost,
    }


def learner(problem, x):
    """An adaptive agent."""
    return dfpd.adaptive_agent(problem.ideal, dfpd.dirichlet(forgetting=0.9), weight=x)


def learners(states, actions):
    """Agents that replan at each step."""
    problem = tabular(states, actions)

    def cost(agent):
        return dfpd.evaluate(KEY, problem, agent, runs=8).cost

    def mixed(x):
        bank = dfpd.mixture(dfpd.dirichlet(forgetting=x) for x in (0.8, 0.95, 1.0))
        return cost(dfpd.adaptive_agent(problem.ideal, bank, weight=x))

    return {
        "simulate a learner": lambda x: dfpd.simulate(KEY, problem, learner(problem, x)).states[-1],
        "evaluate a learner, 8 runs": lambda x: cost(learner(problem, x)),
        "evaluate a mixture, 8 runs": mixed,
        "evaluate self_tuning, 8 runs": lambda x: cost(dfpd.self_tuning(learner(problem, x))),
    }


def linear(order):
    """A random linear system with two inputs."""
    rng, ones = np.random.default_rng(0), np.ones(order)
    dynamics = rng.normal(size=(order, order)) / order**0.5, rng.normal(size=(order, 2))
    model = dfpd.linear.model(*dynamics, noise=ones)
    ideal = dfpd.linear.ideal(state_covariance=ones, action_covariance=np.ones(2))
    problem = dfpd.linear.problem(true_model=model, ideal=ideal, steps=100)

    def plan(x):
        return dfpd.linear.solve(model, ideal, weight=x)

    def learning(x):
        agent = dfpd.adaptive_agent(ideal, dfpd.linear.regression(model, precision=99), weight=x)
        return dfpd.evaluate(KEY, problem, agent, runs=8).cost

    return {
        "linear solve": lambda x: plan(x).gain,
        "linear stability": lambda x: dfpd.linear.stability(model, plan(x)),
        "linear evaluate_exact": lambda x: dfpd.evaluate_exact(problem, plan(x)).cost,
        "linear regression, 8 runs": learning,
    }


def drivers(states, actions):
    """Functions that loop in Python."""
    problem, folder = tabular(states, actions), tempfile.TemporaryDirectory()

    def cost(key, weight):
        return dfpd.evaluate(key, problem, learner(problem, weight), runs=1).cost

    def swept(x, **options):
        grid = {"weight": np.linspace(x, 1, 8)}
        return dfpd.sweep(KEY, cost, grid, seeds=16, progress=False, **options).value

    def tuned(x):
        def exact(_, weight):
            plan = dfpd.solve(problem.ideal.model, problem.ideal, weight=weight)
            return dfpd.evaluate_exact(problem, plan).cost

        return dfpd.tune(KEY, exact, {"weight": x}, bounds=(0, 1), progress=False).value

    def by_hand(x):
        agent = learner(problem, x)
        memory = agent.init()
        for t in range(100):
            decision, memory = agent.act(KEY, memory, t, 0)
            memory = agent.update(memory, 0, decision.action, 1, False)
        return memory

    def draw(x):
        figure = dfpd.plot.curve(kept(x)).figure
        figure.savefig(io.BytesIO())
        plt.close(figure)

    kept = functools.cache(lambda x: swept(x, store=folder.name))
    return {
        "act and update, 100 steps": by_hand,
        "sweep, 128 runs": swept,
        "open_sweep": lambda x: (kept(x), dfpd.open_sweep(folder.name)),
        "compare_best": lambda x: dfpd.compare_best(kept(x), {"weight": 1}),
        "plot": draw,
        "compare, 128 runs": lambda x: dfpd.compare(
            KEY, problem, {w: learner(problem, w) for w in (x, 1.0)}, runs=64, progress=False
        ),
        "tune an exact score": tuned,
    }


def readers(states, actions, rows, large):
    """Files, logs and Gymnasium."""
    problem, rng, folder = (
        tabular(states, actions),
        np.random.default_rng(0),
        tempfile.TemporaryDirectory(),
    )
    path = rng.integers(states, size=rows + 1)
    columns = {
        "state": path[:-1],
        "action": rng.integers(actions, size=rows),
        "next_state": path[1:],
    }
    pandas.DataFrame(columns).to_csv(f"{folder.name}/log.csv", index=False)
    np.savez(
        f"{folder.name}/problem.npz", model=problem.true_model, loss=np.ones((states, actions))
    )
    name = "Taxi-v4" if large else "FrozenLake-v1"
    log = functools.cache(lambda: dfpd.read_log(f"{folder.name}/log.csv"))
    fit = functools.cache(lambda: dfpd.fit_log(log()))
    rule = np.full((500, 6), 1 / 6) if large else np.full((16, 4), 1 / 4)
    return {
        "read_problem": lambda _: dfpd.read_problem(f"{folder.name}/problem.npz"),
        "from_gymnasium": lambda _: dfpd.from_gymnasium(name),
        "run_gymnasium, 1000 steps": lambda _: dfpd.run_gymnasium(KEY, name, rule, steps=1000),
        "read_log": lambda _: log.__wrapped__(),
        "fit_log": lambda _: dfpd.fit_log(log()),
        "advise": lambda _: dfpd.advise(KEY, fit(), problem.ideal),
    }
