"""Settings for the tests and the doctests."""

import gc
import os

import jax
import matplotlib
import numpy as np
import pytest

import dfpd_jax as dfpd

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The command would otherwise fill the user's cache, from this process or from one that it starts.
jax.config.update("jax_enable_compilation_cache", False)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
matplotlib.use("Agg")
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, and little garbage.


def pytest_addoption(parser):
    """Compilation takes most of the time, so CI cannot run every test."""
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


def pytest_configure(config):
    """Declares the marks."""
    config.addinivalue_line("markers", "slowest: with --quick, no case runs")
    config.addinivalue_line("markers", "slow: with --quick, only the first of several cases runs")


def pytest_collection_modifyitems(config, items):
    """Files go to the workers in this order. With short ones last, none waits long at the end."""
    items.sort(key=lambda item: isinstance(item, pytest.DoctestItem))
    if config.getoption("--quick"):
        firsts = {x.function: x for x in reversed(items) if hasattr(x, "callspec")}.values()
        slow = [x for x in items if x.get_closest_marker("slow") and x not in firsts]
        slow += [x for x in items if x.get_closest_marker("slowest")]
        items[:] = [x for x in items if x not in slow]
        config.hook.pytest_deselected(items=slow)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(dfpd=dfpd, jax=jax, np=np)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    yield
    jax.clear_caches()
