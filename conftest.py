"""Settings for the tests and the doctests."""

import jax
import matplotlib
import numpy as np
import pytest

import dfpd_jax as dfpd

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(dfpd=dfpd, jax=jax, np=np)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    yield
    jax.clear_caches()
