"""Answering SIGTERM, with which schedulers and containers ask a process to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

# The status by which shells report the signal.
TERMINATED = 128 + signal.SIGTERM


@contextlib.contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` on the signal, unless the program has its own handler in Python."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def saving_on_sigterm(save: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Saves and then dies of the signal. An exception would wait for the chunks at work."""

    def stop() -> None:
        save()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(TERMINATED)  # The first process of a container cannot die of it.

    return on_sigterm(stop)
