"""Finding out which scheduler this machine has, by asking the installed drivers."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points

from besgate.backend import BackendError, Capability, drivers
from besgate.model import ConfigError, InvalidRequest

_SECONDS = 20
_HOW_TO_CHOOSE = "`besgate connect NAME --backend DRIVER`"


def detect_driver() -> str:
    names = sorted({entry.name for entry in entry_points(group=drivers.GROUP)})
    with ThreadPoolExecutor() as threads:
        obstacles = dict(zip(names, threads.map(_obstacle, names), strict=True))
    found = [name for name, obstacle in obstacles.items() if obstacle is None]
    if len(found) == 1:
        return found[0]
    if found:
        raise ConfigError(
            f"several schedulers answer ({', '.join(found)}); choose one with {_HOW_TO_CHOOSE}"
        )
    said = " ".join(f"[{name}: {obstacle}]" for name, obstacle in obstacles.items())
    raise ConfigError(
        "no scheduler answers. Install its plugin beside besgate, or choose a driver with "
        f"{_HOW_TO_CHOOSE}. The installed ones say: {said}"
    )


def _obstacle(name: str) -> str | None:
    try:
        backend = drivers.open_driver(name, {"timeout": _SECONDS})
    except (ConfigError, InvalidRequest):
        return "it needs settings"
    if Capability.QUEUEING not in backend.capabilities:
        return "it runs jobs on this very machine, so it is never chosen for you"
    try:
        if problem := next(iter(backend.diagnose()), None):
            return problem.partition(". ")[0]
        # Commands prove little: several schedulers share their names, and some imitate others'.
        backend.nodes()
    except Exception as error:  # another scheduler's output can trip a parser in any way
        return str(error) if isinstance(error, BackendError) else repr(error)
    return None
