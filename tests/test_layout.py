"""Imports go one way, and cost no more than they must."""

import ast
import graphlib
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dfpd_jax as dfpd

PACKAGE = Path(dfpd.__file__).parent
ORDER = (
    "aliases xla core loop tabular linear sweeps tuning readers offline examples plot interface cli"
)
LAYERS = ORDER.split()


def imported(path):
    """The full names that a file imports, also inside functions and for types."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {x.name + ".interface" * bool(x.asname) for x in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    return names


def layers_imported(path):
    parts = {name.split(".")[1] for name in imported(path) if name.startswith("dfpd_jax.")}
    return {part if part in LAYERS else "interface" for part in parts - {"__version__"}}


def run(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)


def test_every_part_has_its_place_in_the_order():
    assert {module.name for module in pkgutil.iter_modules([PACKAGE])} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_part_imports_only_those_before_it_and_no_family_that_it_need_not_know(layer):
    unknown = {"tabular", "linear"} - {layer} if layer in ("linear", "sweeps", "tuning") else set()
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - unknown
    paths = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert paths
    for path in paths:
        assert layers_imported(path) <= allowed, path


def test_no_files_import_each_other_in_a_circle():
    """A package's `__init__` counts too, but for the first, which imports only on demand."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.glob("*/**/*.py")
    }

    def module_of(name):
        return name if name in paths or "." not in name else module_of(name.rpartition(".")[0])

    graph = {name: set(map(module_of, imported(path))) for name, path in paths.items()}
    assert "dfpd_jax.tabular.backup" in graph["dfpd_jax.tabular.finite"]
    graphlib.TopologicalSorter(graph).prepare()


def test_only_xla_looks_inside_a_trace():
    inner = {
        "jaxpr",
        "make_jaxpr",
        "eqns",
        "invars",
        "outvars",
        "primitive",
        "aval",
        "interpreters",
        "extend",
    }

    def words(path):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        return attributes.union(*(name.split(".") for name in imported(path)))

    assert {path.parent.name for path in PACKAGE.glob("**/*.py") if words(path) & inner} == {"xla"}


def test_experiments_use_the_public_interface_alone():
    paths = list(PACKAGE.parent.glob("experiments/**/*.py"))
    assert paths
    for path in paths:
        assert layers_imported(path) <= {"interface", "examples", "linear", "plot"}, path


@pytest.mark.parametrize("package", [dfpd, dfpd.linear, dfpd.examples], ids=lambda x: x.__name__)
def test_no_module_has_the_name_of_a_function_that_its_package_exports(package):
    functions = {name for name in package.__all__ if callable(getattr(package, name))}
    assert functions <= set(dir(package))
    assert not functions & {module.name for module in pkgutil.iter_modules(package.__path__)}


@pytest.mark.parametrize("name", ["interface", "linear", "examples", "plot"])
def test_every_public_function_describes_its_arguments_and_its_result(name):
    package = importlib.import_module(f"dfpd_jax.{name}")
    functions = [inspect.unwrap(getattr(package, x)) for x in package.__all__]
    assert any(map(inspect.isfunction, functions))
    for function in filter(inspect.isfunction, functions):
        described = set(re.findall(r"^ *\**(\w+):", function.__doc__, re.MULTILINE))
        assert {"Returns", *inspect.signature(function).parameters} <= described, function


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    imported = run("""
import os, sys, jax
settings, environment = dict(jax.config.values), dict(os.environ)
from dfpd_jax import *
assert all(jax.config.values[name] == value for name, value in settings.items())
assert dict(os.environ) == environment
jax.config.update("jax_num_cpu_devices", 2)  # This fails once the back end has started.
print(*sys.modules)
""").split()
    assert {"dfpd_jax.readers.files", "dfpd_jax.linear.solving"} <= set(imported)
    assert not {"gymnasium", "xarray", "pandas", "scipy.io", "matplotlib"} & set(imported)


def test_the_commands_help_does_not_import_jax():
    output = run("""
import sys
from dfpd_jax.cli import app
app(["study", "--help"], standalone_mode=False)
print("jax" in sys.modules)
""")
    assert "--forgettings" in output
    assert output.split()[-1] == "False"


def test_a_jitted_function_that_is_the_first_to_use_the_package_is_traced_once():
    output = run("""
import jax, dfpd_jax as dfpd
function = jax.jit(lambda x: print(dfpd.solve.__name__))
function(1.0), function(1.0)
""")
    assert output.split() == ["solve"]
