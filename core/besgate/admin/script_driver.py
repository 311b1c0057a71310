"""A program that prints the drivers of the schedulers that this is a login node of, for a job.

It reads the job's script, if that may have directives. `besgate run` starts it, as the CLI loads no
plugins.
"""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points

from besgate.backend import Capability, drivers
from besgate.model import ConfigError, InvalidRequest

_SECONDS = 3


def installed_driver(script: str) -> str | None:
    """That of the script's own scheduler, whose commands suffice."""
    from besgate.builtin.scripts import driver_for
    from besgate.config import Config  # too slow for a job with no directives

    for dialect in Config().open_hooks().dialects:
        with contextlib.suppress(ConfigError):
            name = driver_for(script, [dialect])
            if name and not any(drivers.open_driver(name, {}).diagnose()):
                return name
    return None


def drivers_with_a_cluster() -> list[str]:
    names = sorted({entry.name for entry in entry_points(group=drivers.GROUP)})
    with ThreadPoolExecutor(len(names)) as threads:
        found = threads.map(_has_a_cluster, names)
    return [name for name, has_one in zip(names, found, strict=True) if has_one]


def _has_a_cluster(name: str) -> bool:
    """Commands with no cluster fail at once. Those that keep trying have one, which is down."""
    try:
        backend = drivers.open_driver(name, {"timeout": _SECONDS})
    except (ConfigError, InvalidRequest):  # it needs settings
        return False
    if Capability.QUEUEING not in backend.capabilities:
        return False
    began = time.monotonic()
    try:
        backend.nodes()
    except Exception:  # another scheduler's output can trip a parser in any way
        return time.monotonic() - began >= _SECONDS
    return True


if __name__ == "__main__":
    text = sys.stdin.buffer.read().decode(errors="replace")
    own = installed_driver(text) if text else None
    print(*[own] if own else drivers_with_a_cluster())
