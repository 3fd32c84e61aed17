"""Times each form of the command with an empty compilation cache, and then again with it.

Run it with `python -m experiments.benchmarks.commands` from the root of the clone.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMS = (
    "--help",
    "study paper",
    "study thesis",
    "study switching",
    "study cart_pole",
    "study drifting_gain",
    "study FrozenLake-v1",
    "study Taxi-v4",
    "study examples/machine.mat",
    "study examples/pump.csv --prefer good --avoid broken",
)


def seconds(form, folder):
    """The time of one call, which keeps its cache and its results in `folder`."""
    out = ["--out", f"{folder}/out", "--overwrite"] * form.startswith("study")
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
    began = time.perf_counter()
    command = [Path(sys.executable).with_name("dfpd"), *form.split(), *out]
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    """Prints a Markdown table. Words on the command line choose the forms that hold them."""
    print("| `dfpd` | First, s | Again, s |\n|---|---|---|")
    for form in FORMS:
        if any(word in form for word in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                first, again = seconds(form, folder), seconds(form, folder)
            print(f"| `{form}` | {first:.3g} | {again:.3g} |", flush=True)


if __name__ == "__main__":
    main()
