"""Counting what XLA compiles."""

import jax

_events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: _events.append(name))


def count_compilations(function, *args):
    _events.clear()
    function(*args)
    return sum(name.endswith("backend_compile_duration") for name in _events)
