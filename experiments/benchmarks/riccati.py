"""Times stationary linear designs beside SLICOT's Riccati solver, in float64.

Run it with `python -m experiments.benchmarks.riccati`, after installing the `benchmark` extra.
slycot always solves the problem of weight 1, which is less work than a lower weight, and its time
leaves out forming the cost and the feedback.
"""

import functools
import time

import jax
import numpy as np
import slycot

import dfpd_jax as dfpd
from experiments.benchmarks.clock import seconds

# The numbers of designs, states and inputs.
CASES = (4000, 5, 2), (1, 80, 8)
WEIGHTS = 1.0, 0.7


def systems(count, states, inputs):
    """Random systems whose eigenvalues fill a disc of radius about 1.1, so most are unstable."""
    rng = np.random.default_rng(0)
    A = 1.1 * rng.normal(size=(count, states, states)) / states**0.5
    return A, rng.normal(size=(count, states, inputs)) / states**0.5


def design(A, B, weight):
    """A whole design from the matrices, with its checks and its test of stability."""
    states, inputs = B.shape
    model = dfpd.linear.model(A, B, noise=np.eye(states))
    ideal = dfpd.linear.ideal(state_covariance=np.eye(states), action_covariance=np.eye(inputs))
    return dfpd.linear.solve(model, ideal, weight=weight)


def peer(As, Bs):
    """The time that slycot takes for all the systems, and its feedbacks."""
    problems = [
        (A, B, A.T @ A, B.T @ B + np.eye(B.shape[1]), A.T @ B) for A, B in zip(As, Bs, strict=True)
    ]
    solutions = []

    def loop():
        solutions[:] = [
            slycot.sb02od(*B.shape, A, B, Q, R, "D", L=cross)[0] for A, B, Q, R, cross in problems
        ]

    taken = seconds(loop)
    feedbacks = [
        -np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A + cross.T)
        for (A, B, _, R, cross), P in zip(problems, solutions, strict=True)
    ]
    return taken, np.array(feedbacks)


def main():
    """Prints a Markdown table."""
    jax.config.update("jax_enable_x64", True)
    print("| Designs | States | Inputs | w | First call | Warm | slycot | Ratio | Difference |")
    print("|---" * 9 + "|")
    batched = jax.jit(jax.vmap(design, (0, 0, None)))
    for count, states, inputs in CASES:
        A, B = systems(count, states, inputs)
        theirs, feedbacks = peer(A, B)
        call = functools.partial(batched, A, B) if count > 1 else functools.partial(design, *A, *B)
        for weight in WEIGHTS:
            began = time.perf_counter()
            plan = jax.block_until_ready(call(weight))
            first = time.perf_counter() - began
            if not plan.converged.all():
                raise RuntimeError("A design failed.")
            ours = seconds(functools.partial(call, weight))
            gap = f"{abs(plan.feedback - feedbacks).max():.0e}" if weight == 1 else ""
            print(
                f"| {count:,} | {states} | {inputs} | {weight:g} | {first:.2f} s | "
                f"{1e3 * ours:.0f} ms | {1e3 * theirs:.0f} ms | {theirs / ours:.1f}× | {gap} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
