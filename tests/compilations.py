"""Counting what XLA compiles, and keeping it on disk."""

import contextlib

import jax
from jax.experimental.compilation_cache import compilation_cache

_events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: _events.append(name))


def count_compilations(function, *args):
    _events.clear()
    function(*args)
    return sum(name.endswith("backend_compile_duration") for name in _events)


@contextlib.contextmanager
def persistent_cache(folder):
    """Caches everything in `folder`. With None, the code under test chooses one."""
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    with contextlib.ExitStack() as undo:
        undo.callback(compilation_cache.reset_cache)
        for name, value in settings.items():
            undo.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        yield
