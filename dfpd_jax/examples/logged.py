"""A log that comes with the package."""

from pathlib import Path

from dfpd_jax.readers.logs import Log, read_log

PUMP = Path(__file__).with_name("pump.csv")


def pump_log() -> Log:
    """800 simulated days of a pump, whose service becomes less effective halfway through.

    Returns:
        The log, with 4 states and 3 actions.

    Example:
        >>> dfpd.examples.pump_log().actions
        ('run', 'service', 'replace')
    """
    return read_log(PUMP)
