"""The functions and classes that the package offers."""

from dfpd_jax.core.records import record
from dfpd_jax.core.varying import Varying, varying
from dfpd_jax.loop.adaptive import AdaptiveAgent, adaptive_agent
from dfpd_jax.loop.evaluation import evaluate
from dfpd_jax.loop.exact import evaluate_exact
from dfpd_jax.loop.greedy import greedy
from dfpd_jax.loop.mixing import mixture
from dfpd_jax.loop.protocols import Agent, Decision, Environment, Learner
from dfpd_jax.loop.running import Run, simulate
from dfpd_jax.loop.scores import Score
from dfpd_jax.loop.settings import View
from dfpd_jax.offline.advice import Advice
from dfpd_jax.offline.advising import advise
from dfpd_jax.offline.fitting import Fit, fit_log
from dfpd_jax.readers.axes import from_axes
from dfpd_jax.readers.environments import from_gymnasium
from dfpd_jax.readers.files import read_problem
from dfpd_jax.readers.live import LiveRun, run_gymnasium
from dfpd_jax.readers.logs import Log, read_log
from dfpd_jax.sweeps.comparing import compare, compare_best
from dfpd_jax.sweeps.storing import open_sweep
from dfpd_jax.sweeps.sweeping import sweep
from dfpd_jax.tabular.dual.plans import DualPlan, dual_plan
from dfpd_jax.tabular.exporting import Export, normalised_ideal
from dfpd_jax.tabular.ideals import Ideal, ideal
from dfpd_jax.tabular.learning import Dirichlet, dirichlet
from dfpd_jax.tabular.losses import gaussian_loss
from dfpd_jax.tabular.plans import Plan
from dfpd_jax.tabular.preferring import preferences
from dfpd_jax.tabular.problems import Problem, problem
from dfpd_jax.tabular.self_tuning import self_tuning
from dfpd_jax.tabular.solving import solve
from dfpd_jax.tabular.sparse import sparse_model
from dfpd_jax.tabular.transitions import SparseModel
from dfpd_jax.tuning.gradients import Gradient, gradient
from dfpd_jax.tuning.tuning import Tuned, tune
from dfpd_jax.xla.devices import all_devices

__all__ = [
    "AdaptiveAgent",
    "Advice",
    "Agent",
    "Decision",
    "Dirichlet",
    "DualPlan",
    "Environment",
    "Export",
    "Fit",
    "Gradient",
    "Ideal",
    "Learner",
    "LiveRun",
    "Log",
    "Plan",
    "Problem",
    "Run",
    "Score",
    "SparseModel",
    "Tuned",
    "Varying",
    "View",
    "adaptive_agent",
    "advise",
    "all_devices",
    "compare",
    "compare_best",
    "dirichlet",
    "dual_plan",
    "evaluate",
    "evaluate_exact",
    "fit_log",
    "from_axes",
    "from_gymnasium",
    "gaussian_loss",
    "gradient",
    "greedy",
    "ideal",
    "mixture",
    "normalised_ideal",
    "open_sweep",
    "preferences",
    "problem",
    "read_log",
    "read_problem",
    "record",
    "run_gymnasium",
    "self_tuning",
    "simulate",
    "solve",
    "sparse_model",
    "sweep",
    "tune",
    "varying",
]
